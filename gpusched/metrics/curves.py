"""Adds readings to a curve, so that no step occurs twice and the curve stays small."""

from dataclasses import dataclass, field

from gpusched.metrics.reading import Reading

MOST_POINTS = 600
STEP, EPOCH, REPORT = "step", "epoch", "report"


# The step on its curve's axis, the value, and about how long the job had run by then, counting the
# work in its checkpoint. It is a plain tuple, since every poll loads hundreds.
Point = tuple[float, float | None, float]


@dataclass
class Series:
    """A curve while it is being extended. Its steps rise strictly."""

    axis: str
    points: list[Point] = field(default_factory=list)
    epoch: float | None = None  # of the last reading that this attempt has added

    @classmethod
    def starting_with(cls, reading: Reading) -> "Series":
        if reading.has_step or (reading.step is not None and reading.epoch is None):
            return cls(STEP)
        return cls(REPORT if reading.epoch is None else EPOCH)

    def resume(self, saved_work_s: float) -> None:
        """Forget the work that a new attempt repeats, unless its step numbers will show which."""
        if self.axis == REPORT:
            self.points = [point for point in self.points if point[2] < saved_work_s]

    def add(self, reading: Reading, work_s: float) -> None:
        """A step that comes again replaces its earlier value, and all that followed it."""
        points, epoch_before, self.epoch = self.points, self.epoch, reading.epoch
        is_new_epoch = epoch_before is not None and (reading.epoch or 0) > epoch_before
        if self.axis == STEP and points and is_new_epoch and (reading.step or 0) <= points[-1][0]:
            # The job counts its steps anew in each epoch.
            self.axis, points[:] = EPOCH, [(epoch_before or 0, *points[-1][1:])]
        if self.axis == REPORT:
            step: float | None = points[-1][0] + 1 if points else 1
        else:
            step = reading.step if self.axis == STEP else reading.epoch
        if step is None:
            return
        step = round(step, 9)
        while points and points[-1][0] >= step:
            points.pop()
        points.append((step, reading.value, round(work_s, 2)))
        if len(points) > MOST_POINTS:
            self._thin()

    def _thin(self) -> None:
        """Keeps the first point, and the last in each of so many equal stretches of the axis."""
        first, *others = self.points
        width = (others[-1][0] - first[0]) / (MOST_POINTS // 2)
        kept = {(point[0] - first[0]) // width: point for point in others}
        self.points = [first, *kept.values()]
