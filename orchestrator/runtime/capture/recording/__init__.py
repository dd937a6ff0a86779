"""Recording a step's operators, and noticing when a recording no longer holds."""
