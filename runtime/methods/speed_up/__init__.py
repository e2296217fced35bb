"""Speed Up: learns a job by itself, and then samples it as fast as a fidelity allows."""
