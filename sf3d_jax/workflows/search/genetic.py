"""A genetic algorithm with tournament selection, blend crossover, Gaussian mutation and elitism."""

from functools import partial

import numpy as np

from sf3d_jax.core.types import FloatArray
from sf3d_jax.workflows.search.history import SearchHistory
from sf3d_jax.workflows.search.objective import SearchObjective, to_standard_normal, to_unit_cube

SURVIVOR_FRACTION = 0.25  # fraction of the batch size
BLEND_CROSSOVER_ALPHA = 0.5  # extrapolation, as a fraction of the parents' difference
MUTATION_RATE = 0.5
MUTATION_STD_RANGE = (0.1, 1.5)  # nominal standard deviations, sampled per offspring
CATEGORICAL_MUTATION_RATE = 0.1  # probability of resampling a category


def run_genetic_search(history: SearchHistory, rng: np.random.Generator) -> None:
    population = history.evaluate_nominal_batch(rng)
    for _ in history.iterate_rounds(population):
        population = history.select_highest_risk(
            population, max(round(SURVIVOR_FRACTION * history.batch_size), 2)
        )
        sample_offspring = partial(
            generate_offspring, history.objective, history.points[population], rng
        )
        offspring = history.evaluate_points(
            history.objective.sample_proposal(rng, sample_offspring, history.batch_size)
        )
        # Offspring come first so that they win ties, which lets the search cross plateaus.
        population = np.concatenate([offspring, population])


def generate_offspring(
    objective: SearchObjective,
    ranked_parents: FloatArray,
    rng: np.random.Generator,
    offspring_count: int,
) -> FloatArray:
    """Generate `offspring_count` offspring from `ranked_parents`, sorted by descending fitness."""
    parent_a, parent_b = to_standard_normal(ranked_parents)[
        rng.integers(len(ranked_parents), size=(2, 2, offspring_count)).min(0)
    ]
    blend = rng.uniform(-BLEND_CROSSOVER_ALPHA, 1 + BLEND_CROSSOVER_ALPHA, parent_a.shape)
    log_min, log_max = np.log(MUTATION_STD_RANGE)
    mutation_std = np.exp(rng.uniform(log_min, log_max, (offspring_count, 1)))
    mutation = rng.normal(0, mutation_std, parent_a.shape) * (
        rng.random(parent_a.shape) < MUTATION_RATE
    )
    genes = parent_a + blend * (parent_b - parent_a) + mutation
    for axis in objective.category_probabilities:  # categories are unordered
        inherited_genes = np.where(blend[:, axis] < 0.5, parent_a[:, axis], parent_b[:, axis])
        is_resampled = rng.random(offspring_count) < CATEGORICAL_MUTATION_RATE
        genes[:, axis] = np.where(
            is_resampled, rng.standard_normal(offspring_count), inherited_genes
        )
    return to_unit_cube(genes)
