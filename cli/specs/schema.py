"""`fusefleet schema`."""

import json


def schema() -> None:
    """Print the JSON Schema of a spec.

    With it an editor completes, explains and checks a spec's keys.
    Name the file in a spec's first line: # yaml-language-server: $schema=fusefleet.schema.json

    Example: fusefleet schema > fusefleet.schema.json
    """
    from fusefleet.configs.schema import spec_schema

    print(json.dumps(spec_schema(), indent=2))
