"""What a study found: tables, audits and figures."""
