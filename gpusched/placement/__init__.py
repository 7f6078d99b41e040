"""Pure decisions: jobs, offers, history and the time go in; choices with reasons come out."""
