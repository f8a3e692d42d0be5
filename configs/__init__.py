"""The shipped configs, installed as `transformer.configs`."""
