"""When to buy: wait, run on spot or run on-demand, judged from the history before now."""

from gpusched.placement.timing.history import History, Outlook, limit_outlook
from gpusched.placement.timing.policy import advise
from gpusched.placement.timing.terms import Advice, Holding, Quote, Task

__all__ = ["Advice", "History", "Holding", "Outlook", "Quote", "Task", "advise", "limit_outlook"]
