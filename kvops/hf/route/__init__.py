"""May this call go fast? The only folder that says no before a pass runs."""
