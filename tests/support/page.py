"""ComfyUI's real front end in a browser."""

from itertools import combinations

from playwright.sync_api import expect

SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Workflow.Persist": False,
    "Comfy.Minimap.Visible": False,
    "Comfy.EnableWorkflowViewRestore": True,
    "Comfy.ColorPalette": "dark",
    "LiteGraph.Canvas.MaximumFps": 10,  # Without a GPU, each frame of the canvas is costly.
}


class ComfyPage:
    def __init__(self, page, server, vue_nodes, screenshots):
        self.page, self.server, self.errors = page, server, []
        self.vue_nodes = vue_nodes
        self._name = "nodes2" if vue_nodes else "classic"
        self._screenshots = screenshots
        server.client.request(
            "POST", "/settings", json=SETTINGS | {"Comfy.VueNodes.Enabled": vue_nodes}
        )
        page.on("pageerror", lambda error: self.errors.append(error.stack))
        page.on("console", self._note_error)
        page.goto(server.client.url)
        self.wait_until_ready()
        # A new ComfyUI has errors of its own, such as a missing user.css.
        self.errors[:] = [error for error in self.errors if "slipstream" in error.lower()]

    def _note_error(self, message):
        # The headless server's policy stops the front end's look-ups of downloads and packs.
        # It also asks, at times of its own, for user and input files that a new ComfyUI lacks.
        is_a_file = any(part in message.location["url"] for part in ("/userdata", "type=input"))
        expected = "Content Security Policy" in message.text or is_a_file
        if message.type == "error" and not expected:
            self.errors.append(f"{message.text} at {message.location['url']}")

    def wait_until_ready(self):
        self.page.wait_for_function(
            "window.app?.extensionManager?.workflow?.activeWorkflow", timeout=120_000
        )
        self.page.locator("#splash-loader").wait_for(state="hidden")

    def load(self, workflow):
        self.page.evaluate("(workflow) => app.loadGraphData(workflow)", workflow)

    def saved(self):
        return self.page.evaluate("JSON.parse(JSON.stringify(app.graph.serialize()))")

    def prompt(self):
        return self.page.evaluate("async () => (await app.graphToPrompt()).output")

    def queue(self, meanwhile=lambda: None, press="app.queuePrompt(0)"):
        """Queues as the Run button does, and returns the prompt's entry in /history."""
        self.page.evaluate(
            """() => { window.ended = new Promise((resolve, reject) => {
                const ends = ["execution_success", "execution_error", "execution_interrupted"];
                for (const end of ends)
                    app.api.addEventListener(end, (e) => resolve(e.detail.prompt_id));
                setTimeout(() => reject(new Error("the prompt did not end")), 120000);
            }) }"""
        )
        self.page.evaluate(f"void {press}")
        meanwhile()
        prompt_id = self.page.evaluate("window.ended")
        # The server announces the end just before it files the history.
        while not (history := self.server.client.get(f"/history/{prompt_id}")):
            self.page.wait_for_timeout(20)
        self.wait_until_drawn()
        return history[prompt_id]

    def wait_until_drawn(self):
        self.page.evaluate(
            """async () => {
                app.canvas.draw(true, true);
                for (let i = 0; i < 3; i++) await new Promise(requestAnimationFrame);
            }"""
        )

    def reload(self):
        self.page.reload()
        self.wait_until_ready()
        self.errors[:] = [error for error in self.errors if "slipstream" in error.lower()]

    def wait_until_idle(self):
        while any(self.server.client.get("/queue").values()):
            self.page.wait_for_timeout(200)
        self.page.wait_for_timeout(1000)

    def tab(self):
        return self.page.evaluate("app.extensionManager.workflow.activeWorkflow.filename")

    def switch_to(self, tab):
        self.page.locator(".workflow-tab").get_by_text(tab, exact=True).click()
        self.page.wait_for_function(
            "(tab) => app.extensionManager.workflow.activeWorkflow.filename === tab", arg=tab
        )

    def set(self, kind, name, value):
        self.page.evaluate(
            """([kind, name, value]) => { app.graph.nodes.find((node) => node.type === kind)
                .widgets.find((widget) => widget.name === name).value = value }""",
            [kind, name, value],
        )

    def insert(self, kind, before):
        """Puts a new node of this class on the MODEL that goes into a node of the other."""
        self.page.evaluate(
            """([kind, before]) => {
                const user = app.graph.nodes.find((node) => node.type === before);
                const [node, source] = [LiteGraph.createNode(kind), user.getInputNode(0)];
                app.graph.add(node);
                source.connect(0, node, 0);
                node.connect(0, user, 0);
            }""",
            [kind, before],
        )

    def panel(self, kind):
        """The DOM widget of the first node of this class in the graph on show."""
        self.page.evaluate(
            """(kind) => app.canvas.graph.nodes.find((node) => node.type === kind)
                .widgets.find((widget) => widget.name === "slipstream_result")
                .element.dataset.kind = kind""",
            kind,
        )
        return self.page.locator(f"[data-kind={kind}]")

    def speed_up(self):
        """Runs the command, and returns what it told the user."""
        return self.page.evaluate(
            """async () => {
                const { toast, command } = app.extensionManager;
                const [told, add] = [[], toast.add];
                toast.add = (message) => told.push(message) && add.call(toast, message);
                await command.execute("Slipstream.SpeedUpWorkflow");
                toast.add = add;
                return told.map(({ summary, detail }) => `${summary}: ${detail}`).join();
            }"""
        )

    def close_tab(self):
        """Many open tabs slow the page down, and toasts lie over its buttons."""
        self.page.evaluate(
            """async () => { const store = app.extensionManager.workflow;
                document.querySelectorAll(".p-toast-close-button").forEach((it) => it.click());
                app.extensionManager.toast.removeAll?.();
                for (const tab of store.openWorkflows.slice(0, -1))
                    if (!store.isActive(tab)) await store.closeWorkflow(tab) }"""
        )

    def enter(self, index=0):
        """Opens one of the subgraph nodes of the root graph."""
        self.page.evaluate(
            """(index) => { app.canvas.setGraph(app.graph);
                const holder = app.graph.nodes.filter((node) => node.subgraph)[index];
                app.canvas.openSubgraph(holder.subgraph, holder) }""",
            index,
        )
        self.wait_until_drawn()

    def replace_node(self):
        replace = self.page.get_by_role("button", name="Replace Node")
        details = self.page.get_by_test_id("error-overlay-see-errors")
        replace.or_(details).first.wait_for()
        if not replace.count():
            details.click()
        while replace.count():  # Each type of node has a button.
            count = replace.count()
            replace.first.dispatch_event("click")  # A real click waits for each row to slide.
            expect(replace).to_have_count(count - 1)
        self.page.evaluate("app.extensionManager.setting.set('Comfy.RightSidePanel.IsOpen', false)")

    def choose(self, kind, text):
        """Takes this entry of a node's menu."""
        entry = """([kind, text]) => app.canvas
            .getNodeMenuOptions(app.graph.nodes.find((node) => node.type === kind))
            .find((entry) => entry?.content === text)"""
        self.page.wait_for_function(entry, arg=[kind, text]).evaluate("(it) => it.callback()")

    def undo(self):
        self.page.evaluate("app.extensionManager.command.execute('Comfy.Undo')")

    def boxes(self):
        """Each graph's nodes by id, as left, top, right and bottom."""
        return self.page.evaluate(
            """() => [app.graph, ...app.graph.subgraphs.values()].map((graph) =>
                Object.fromEntries(graph.nodes.map(({ id, pos: [x, y], size: [w, h], flags }) =>
                    [id, [x, y - 30, x + w, flags.collapsed ? y : y + h]])))"""
        )

    def overlaps(self):
        return {
            (index, a, b)
            for index, boxes in enumerate(self.boxes())
            for (a, one), (b, other) in combinations(sorted(boxes.items()), 2)
            if all(one[i] < other[i + 2] - 1 and other[i] < one[i + 2] - 1 for i in (0, 1))
        }

    def look_at(self, kind, scale=1.0):
        self.page.evaluate(
            """([kind, scale]) => {
                const node = app.canvas.graph.nodes.find((node) => node.type === kind);
                app.canvas.ds.scale = scale;
                app.canvas.centerOnNode(node);
            }""",
            [kind, scale],
        )
        self.wait_until_drawn()

    def screenshot(self, name):
        if self._screenshots:
            self.page.screenshot(path=self._screenshots / f"{name}-{self._name}.png")


def runs_of(entry):
    assert entry["status"]["status_str"] == "success", entry["status"]
    return next(o for o in entry["outputs"].values() if "slipstream_report" in o)[
        "slipstream_report"
    ][0]["runs"]
