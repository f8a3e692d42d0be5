"""The paper, section 5."""
