"""What users call. No loop lives here."""
