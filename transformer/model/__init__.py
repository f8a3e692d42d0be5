"""The paper, section 3."""
