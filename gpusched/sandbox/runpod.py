from gpusched.sandbox.records import Rules
from gpusched.sandbox.wire import Reply, Route, Wire


class Unwritten(Wire):
    rules = Rules()

    def routes(self) -> list[Route]:
        return []

    def error(self, status: int, message: str) -> Reply:
        return message, status


WIRE = Unwritten
