"""Other tools' job files, read as ours. Each field is mapped, named in a note, or refused."""
