"""What every other part uses: messages, files, the process, settings, metrics and users' code."""
