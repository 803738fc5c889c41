"""Common names of config keys in other libraries, for the hint of an unknown-key error."""

# A hint applies only in a section that has the key. Synonyms are never accepted as input.
KEY_SYNONYMS = {
    "discount": ("gamma", "discount_factor"),
    "trace_decay": ("gae_lambda", "lambda", "lam"),
    "clip": ("clip_range", "clip_eps", "clip_coef", "clip_param"),
    "entropy_weight": ("ent_coef", "entropy_coef", "entropy_coeff", "entropy_cost"),
    "learning_rate": ("lr",),
    "worlds": ("num_envs", "n_envs", "episodes", "num_episodes"),
    "horizon": ("n_steps", "num_steps", "rollout_length", "unroll_length"),
    "epochs": ("update_epochs", "num_sgd_iter"),
    "widths": ("hidden_sizes", "hidden_layers", "net_arch"),
    "memory": ("rnn_size", "gru_size", "time_constant"),
    "unroll": ("bptt_length", "sequence_length"),
    "steps": ("total_timesteps", "num_timesteps"),
    "seconds": ("duration", "episode_length"),
    "mu": ("friction",),
    "grade": ("slope",),
    "among": ("background", "background_controller"),
    "share": ("fraction", "penetration_rate"),
    "trip": ("goal_distance", "route_length"),
    "casts": ("pool_size", "num_scenes"),
    "least_slip": ("min_slip",),
    "steepest": ("max_grade",),
    "roughest": ("max_roughness",),
    "rarest": ("min_typicality",),
}
