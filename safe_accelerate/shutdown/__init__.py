"""What happens after a fault is found: the decision, the report, the alerts and the end of the process."""
