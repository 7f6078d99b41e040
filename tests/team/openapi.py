"""python -m tests.team.openapi > docs/openapi.json"""

import json

from gpusched.api.app import make_api


def document():
    return json.loads(json.dumps(make_api(None).openapi()))


if __name__ == "__main__":
    print(json.dumps(document(), indent=1))
