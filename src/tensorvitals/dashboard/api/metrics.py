from tensorvitals.dashboard.questions import Route

ROUTES: dict[str, Route] = {}
