"""Converting and editing workflows."""
