"""The paper, section 3. Start at transformer.py. What came after the paper stands behind an `if`."""
