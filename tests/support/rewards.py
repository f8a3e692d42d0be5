"""Metrics of a researcher's own."""


def brevity(hypotheses, references, sources):
    return [-len(one) for one in hypotheses]


def total_brevity(hypotheses, references, sources):
    return -sum(map(len, hypotheses))


def length_of_the_reference(hypotheses, references, sources):
    return [100 * len(source) + len(right) for right, source in zip(references, sources, strict=True)]
