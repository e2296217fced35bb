"""Where Speed Up goes in a prompt. The page's command and the --speed-up flag both ask this.

Samplers are found by the types that nodes take and give, so that any pack's fit.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

SPEED_UP, REPORT, LEARN = "SlipstreamSpeedUp", "SlipstreamTimingReport", "SlipstreamLearnProfile"
# Caches of KV pairs or of text are exact, and stay.
CACHE = re.compile(
    "(Tea|Mag|Easy|Lazy|FB|FirstBlock|Deep|Auto)Cache|CacheDiT|WanCacheOptimizer|TaylorSeer"
    "|Spectrum"
)
# Speed Up takes these off its own branch, so they can stay on for other samplers.
REPLACEABLE = re.compile("^(Slipstream|EasyCache$|LazyCache$)")
PIPE = re.compile("PIPE|CONTEXT")  # Links of such types carry a MODEL among other things.
SAMPLER_INPUTS = {"steps", "sigmas", "seed", "noise_seed", "denoise"}
ANY = ("*", "COMFY_MATCHTYPE_V3")

THROUGH_A_PIPE = "takes its MODEL through a pipe. Add Speed Up by hand, before the pipe is made"

Json = dict[str, Any]
Link = list[Any]


def is_link(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)


def _is_pipe(kind: str) -> bool:
    return bool(PIPE.search(kind))


def feeding(prompt: Mapping[str, Json], nodes: Iterable[str]) -> set[str]:
    """Returns these nodes, and all that they depend on."""
    pending, found = list(nodes), set()
    while pending:
        if (key := pending.pop()) in prompt and key not in found:
            found.add(key)
            pending += [
                value[0] for value in prompt[key].get("inputs", {}).values() if is_link(value)
            ]
    return found


@dataclass
class Task:
    """What to do for one MODEL of a sampler or guider, or in `why` the reason to leave it."""

    id: str
    why: str = ""
    is_harmless: bool = False  # Another instance of its subgraph may get the node all the same.
    input: str = ""  # The sampler's MODEL comes in here.
    decoder: str = ""  # This node's `vae_input` has the VAE.
    vae_input: str = ""
    gives_pictures: bool = True
    caches: list[str] = field(default_factory=list)  # They are to be bypassed.
    turn_on: str = ""  # This bypassed Speed Up is to be turned on, in place of a new one.
    report: Link | None = None  # A subgraph's node holds no panel, so a Timing Report goes here.


class Wiring:
    def __init__(self, prompt: Mapping[str, Json], schemas: Mapping[str, Json]) -> None:
        """`schemas` are as in /object_info."""
        self._prompt, self._schemas = prompt, schemas
        self.running = feeding(prompt, (k for k in prompt if self._schema(k).get("output_node")))

    def tasks(
        self,
        off: Collection[str] = (),
        places: Mapping[str, object] | None = None,
        only: Collection[str] | None = None,
        keeps_caches: bool = False,
    ) -> list[Task]:
        """The prompt must hold its bypassed Speed Ups too, which `off` lists.

        `places` maps ids to the workflow's nodes, which the instances of a subgraph share. With
        `only`, it leaves each sampler that is not among those nodes or guided by one.
        """
        found = [self._task(key, name, off) for key, name in self._models_of_samplers()]
        found += (Task(key, THROUGH_A_PIPE, True) for key in self._samplers_on_pipes())
        instances: dict[object, list[Task]] = {}
        for task in found:
            if keeps_caches and task.caches:
                task.why = "has a cache, which stays"
            instances.setdefault(((places or {}).get(task.id, task.id), task.input), []).append(
                task
            )
        tasks = []
        for own in instances.values():
            guided = (self._guided_by(task.id) for task in own)
            if only is None or any(key in only for keys in guided for key in keys):
                tasks += own
            if any(task.why and not task.is_harmless for task in own):
                for task in own:
                    task.why = task.why or "shares its subgraph with a sampler that was left"
        self._spare_shared_caches(tasks)
        self._place_reports([task for task in tasks if ":" in task.id and not task.why])
        return tasks

    def reaches_a_sampler(self, key: str) -> bool:
        """Tells whether a node's MODEL leads to a sampler that an output needs."""
        users = self._downstream(
            key, lambda kind: kind not in ("SIGMAS", "LATENT", "IMAGE", "CLIP")
        )
        return any(each in self.running and self._gives(each, "LATENT", "IMAGE") for each in users)

    def samplers_of(self, key: str) -> set[str]:
        """Returns the running nodes that sample with a node's MODEL."""
        users = self._downstream(
            key, lambda kind: kind in ("MODEL", "GUIDER", *ANY) or _is_pipe(kind)
        )
        own = (each for each in users if each in self.running and not self._is_bundle(each))
        return {each for each in own if self._gives(each, "LATENT", "IMAGE")}

    def unwatched(self) -> list[str]:
        """Lists the samplers with a MODEL whose work no node of ours counts."""
        chains = [(key, self._model_chain(key, name)) for key, name in self._models_of_samplers()]
        chains += [(key, self._model_chain(key)) for key in self._samplers_on_pipes()]
        ours = {
            k for k, node in self._prompt.items() if node["class_type"].startswith("Slipstream")
        }
        found = (key for key, chain in chains if key in self.running and not ours & set(chain))
        return list(dict.fromkeys(found))

    def _spare_shared_caches(self, tasks: list[Task]) -> None:
        """Bypassing a cache must not slow down a sampler that gets no Speed Up."""
        for task in [each for each in tasks if each.caches and not each.why]:
            served = {key for t in tasks if not t.why for key in self._guided_by(t.id)}
            shared = [key for key in task.caches if self.samplers_of(key) - served]
            if all(REPLACEABLE.search(self._prompt[key]["class_type"]) for key in shared):
                task.caches = [key for key in task.caches if key not in shared]
            else:
                task.why = "shares its cache with a sampler that was left, so the cache stays"
                return self._spare_shared_caches(tasks)
        return None

    def _guided_by(self, key: str) -> list[str]:
        return self._downstream(key, lambda kind: kind == "GUIDER")

    def _task(self, key: str, name: str, off: Collection[str]) -> Task:
        if key not in self.running:
            return Task(key, "leads to no output, so it never runs", True)
        chain, task = self._model_chain(key, name), Task(key, input=name)
        ours = [each for each in chain if self._prompt[each]["class_type"] == SPEED_UP]
        # An instance of a subgraph that was off the first time has the node, but not yet its VAE.
        whole = [each for each in ours if each != chain[0] or self._input_of(each, "VAE")]
        task.turn_on = next(iter(whole), "")
        task.caches = [each for each in chain if CACHE.search(self._prompt[each]["class_type"])]
        if any(each not in off for each in whole):
            return Task(key, "has Speed Up already", True)
        if any(self._prompt[each]["class_type"] == LEARN for each in chain):
            return Task(key, "is learning a profile, which turns every speed-up off")
        if self._prompt[key]["inputs"].get("sampler_name") == "dpm_adaptive":
            return Task(key, "uses dpm_adaptive, whose steps cannot be forecast")
        self._find_decoder(task)
        if not task.decoder:
            return Task(key, "makes a latent that no VAE decodes, so fidelity cannot be measured")
        return task

    def _find_decoder(self, task: Task) -> None:
        """A picture's decoder comes before a sound's."""
        users = [
            key
            for key in self._downstream(task.id, lambda kind: kind in ("LATENT", "GUIDER", *ANY))
            if self._input_of(key, "VAE") and not self._is_bundle(key)
            if self._gives(key, "IMAGE") or not self._gives(key, "LATENT", "CONDITIONING")
        ]
        pictures = [key for key in users if self._gives(key, "IMAGE", "VIDEO")]
        user, task.gives_pictures = next(iter(pictures or users), ""), bool(pictures)
        # Some packs' samplers hand the VAE on, and taking it from behind one would make a circle.
        while name := self._input_of(user, "VAE") or self._pipe_of(user):
            source = self._prompt[user]["inputs"][name][0]
            if name != self._pipe_of(user) and task.id not in feeding(self._prompt, [source]):
                task.decoder, task.vae_input = user, name
                return
            user = source

    def _place_reports(self, tasks: list[Task]) -> None:
        reported = [key for key, node in self._prompt.items() if node["class_type"] == REPORT]
        reported = [key for key in reported if ":" not in key]
        for task in sorted(tasks, key=lambda task: -len(feeding(self._prompt, [task.id]))):
            after, holder = self._downstream(task.id), f"{task.id.split(':')[0]}:"
            if set(after) & set(reported):
                continue
            links = [(k, name, v) for k in after for name, v in self._links(k) if v[0] in after]
            results = [(key, link) for key, _, link in links if self._type(link) != "GUIDER"]
            leaving = (
                v for k, v in results if v[0].startswith(holder) and not k.startswith(holder)
            )
            # Before a switch, a report would make ComfyUI run the branch that was not chosen.
            lazy = [k for k, name, _ in links if self._spec(k, name)[-1].get("lazy")]
            if results:
                task.report = [lazy[-1], 0] if lazy else next(leaving, results[-1][1])
                reported.append(task.report[0])

    def _models_of_samplers(self) -> Iterator[tuple[str, str]]:
        """Yields each sampler with each of its MODEL inputs. A guider samples by its first."""
        for key in self._prompt:
            # A detailer gives no latent. It takes a VAE and a prompt, and gives a picture.
            redraws = self._input_of(key, "VAE") and self._input_of(key, "CONDITIONING")
            samples = self._gives(key, "LATENT") or (redraws and self._gives(key, "IMAGE"))
            names = self._inputs_of(key, "MODEL")
            if self._gives(key, "GUIDER"):
                yield from ((key, name) for name in names[:1])
            elif samples and not self._is_bundle(key):
                yield from ((key, name) for name in names)

    def _samplers_on_pipes(self) -> list[str]:
        piped = (k for k in self._prompt if self._pipe_of(k) and not self._input_of(k, "MODEL"))
        drawing = (key for key in piped if self._gives(key, "LATENT", "IMAGE"))
        return [key for key in drawing if key in self.running and self._has_sampler_inputs(key)]

    def _is_bundle(self, key: str) -> bool:
        """A node such as rgthree's Context takes and gives a MODEL and a latent, and only that."""
        return self._gives(key, "MODEL") and not self._has_sampler_inputs(key)

    def _has_sampler_inputs(self, key: str) -> bool:
        return bool(SAMPLER_INPUTS & self._schema(key).get("input", {}).get("required", {}).keys())

    def _pipe_of(self, key: str) -> str:
        return next((name for name, link in self._links(key) if _is_pipe(self._type(link))), "")

    def _model_chain(self, key: str, name: str = "") -> list[str]:
        """Lists the nodes that the MODEL of this input or pipe passes through, the last first."""
        found = [self._prompt[key]["inputs"][name or self._pipe_of(key)][0]]
        for each in found:
            links = [link for _, link in self._links(each)]
            sources = [v[0] for v in links if self._type(v) in ("MODEL", *ANY)]
            sources = sources or [v[0] for v in links if _is_pipe(self._type(v))]
            found += [source for source in dict.fromkeys(sources) if source not in found]
        return [each for each in found if each in self._prompt]

    def _downstream(self, key: str, follows: Callable[[str], bool] = bool) -> list[str]:
        """Lists this node and those that take what it gives, the nearest first."""
        found = [key]
        for source in found:
            for other in sorted(self._prompt.keys() - found, key=lambda key: (len(key), key)):
                if any(v[0] == source and follows(self._type(v)) for _, v in self._links(other)):
                    found.append(other)
        return found

    def _links(self, key: str) -> Iterator[tuple[str, Link]]:
        inputs = self._prompt[key]["inputs"] if key in self._prompt else {}
        return ((name, value) for name, value in sorted(inputs.items()) if is_link(value))

    def _schema(self, key: str) -> Json:
        return self._schemas.get(self._prompt.get(key, {}).get("class_type", ""), {})

    def _gives(self, key: str, *kinds: str) -> bool:
        return any(kind in kinds for kind in self._schema(key).get("output", ()))

    def _type(self, link: Link) -> str:
        return str([*self._schema(link[0]).get("output", ())[link[1] :], "?"][0])

    def _declared(self, key: str) -> Json:
        declared = self._schema(key).get("input", {})
        return {**declared.get("required", {}), **declared.get("optional", {})}

    def _spec(self, key: str, name: str) -> list[Json]:
        return [{}, *(each for each in self._declared(key).get(name, ()) if isinstance(each, dict))]

    def _input_of(self, key: str, kind: str) -> str:
        """Returns the name of the node's first linked input of this type, if it has one."""
        return next(iter(self._inputs_of(key, kind)), "")

    def _inputs_of(self, key: str, kind: str) -> list[str]:
        linked, declared = dict(self._links(key)), self._declared(key)
        return [name for name, spec in declared.items() if spec[0] == kind and name in linked]
