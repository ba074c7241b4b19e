"""What a study found: tables, audits and figures."""

__all__: list[str] = []
