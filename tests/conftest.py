from hypothesis import HealthCheck, settings

settings.register_profile(
    "warmslot",
    derandomize=True,
    max_examples=100,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("warmslot")
