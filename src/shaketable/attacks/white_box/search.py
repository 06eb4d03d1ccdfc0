"""The gradient search of ``auto``, and its failure indicators (Carlini et al., 2019; Pintor et al., 2022)."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from shaketable.attacks import square
from shaketable.attacks.black_box.perturbations import normalize_rms
from shaketable.attacks.black_box.search import run_black_box_search
from shaketable.attacks.scenario import Scenario
from shaketable.attacks.white_box.candidate_search import NO_PROGRESS_RATIO, CandidateSearch
from shaketable.attacks.white_box.descent import MAX_CLEARANCE
from shaketable.attacks.white_box.gate_search import GateSearch, find_output_saturations
from shaketable.attacks.white_box.model_variants import ModelVariants, describe_unmasking_error
from shaketable.attacks.white_box.relaxation import RESUMING_STAGE
from shaketable.attacks.white_box.stages import LINEAR_STAGES, RESTART_STAGE
from shaketable.core.target import Target
from shaketable.models.gradients.taint import TaintTracer
from shaketable.models.translation import compare_translations
from shaketable.records.messages import Message
from shaketable.threats.projected_gradient import BestPerturbations, Iterate, run_projected_gradient

CHECK_SAMPLE_SIZE = 24
"""The number of robust examples on which a failure indicator is tested, and which get the query search first."""
RANDOM_QUERY_COUNT = 12
"""The random queries per sampled example, which test whether random search outperforms the gradients."""
RATE_DRAW_COUNT, RATE_MOMENTUM = 16, 0.7
RATE_STEP_SIZES = tuple(0.8 * 0.85**step for step in range(12))
"""The draws that measure a random model's success rate, and the descent that raises it."""
RELAXATION_WIDTHS = (1.0, 0.1)
"""The widths of a comparison's surrogate, relative to the RMS distance from its threshold."""
QUANTIZED_MARGINS = math.log(2**8), math.log(2**16)
"""The range of the margin at the smallest positive probability of a quantised output or of a vote."""


def count_borderline_examples(example_count: int) -> int:
    """Return the number of examples by which two equally strong searches may differ: 2%, and at least one."""
    return max(1, example_count // 50)


def cap_saturated_margins(margins: Tensor, class_count: int) -> Tensor:
    """Replace each margin at a probability of 0 by the largest other margin, if the probabilities are quantised.

    A probability of 0 is read as the smallest positive float, which gives a margin of about 87 or 708. But it only
    means less than one level or one vote. A margin above ``QUANTIZED_MARGINS`` shows that there are no such levels.
    """
    is_saturated = torch.zeros_like(margins, dtype=torch.bool)
    for dtype in (torch.float32, torch.float64):
        log_top_probability = margins + math.log(torch.finfo(dtype).tiny)
        is_saturated |= (-math.log(class_count) - 0.1 < log_top_probability) & (log_top_probability < 0.1)
    cap = margins.masked_fill(is_saturated, 0).nan_to_num(0).max().clamp(min=QUANTIZED_MARGINS[0])
    return margins.where(~is_saturated | (cap > QUANTIZED_MARGINS[1]), cap)


class WhiteBoxSearch:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.variants = ModelVariants(scenario.target, scenario.ball.x, scenario.log, scenario.is_random)
        self.best = BestPerturbations(scenario.ball)
        self.no_gradient_mask = torch.ones_like(scenario.target.y, dtype=torch.bool)
        self.never_fooled_mask = self.no_gradient_mask.clone()
        """The examples without a success at any radius, even above the budget."""
        self.estimate = torch.full_like(self.best.margin, torch.inf)
        """The estimated minimum perturbation per example, as a ratio to its budget."""
        self.has_converged = True
        self.skipped_count = 0
        """The number of model evaluations that were skipped at fixed points."""
        self._translation_diagnostics: dict[str, Message] = {}
        self.has_partial_gradient = self.variants.has_partial_gradient(scenario.ball, scenario.generator)

    @property
    def robust_indices(self) -> Tensor:
        return (~(self.best.margin < 0)).nonzero()[:, 0]

    def run_search(self, thorough: bool) -> Tensor:
        """Return the best perturbation per example. With ``thorough``, escalate even without a failure indicator."""
        self._search_variants()
        diagnostics = self._search_hidden_paths() | self._translation_diagnostics if len(self.robust_indices) else {}
        if len(self.robust_indices) and (
            thorough or diagnostics or self._check_indicators() or self._is_random_search_better()
        ):
            self._escalate_search()
        if len(self.robust_indices):
            self.scenario.log.diagnostics.update(diagnostics | self._translation_diagnostics)
        if self.variants.is_random and not self.variants.is_smoothed:
            self._raise_success_rates()
        return self.best.delta

    def resume_search(self, indices: Tensor, delta: Tensor) -> None:
        """Record another search's perturbations, and descend from those that fail. For a translated model."""
        self._evaluate_proposals(indices, delta)
        is_robust = torch.isin(indices, self.robust_indices)
        if len(indices := indices[is_robust]):
            variant, ball = self.variants.search_targets[0][indices], self.scenario.ball[indices]
            search = self.variants.create_search(variant, ball, self.scenario.generator)
            search.delta = delta[is_robust][search.example_index]
            search.run_stage(RESUMING_STAGE)
            self._evaluate_proposals(indices, ball.project(search.get_best_delta()))
            self.scenario.log.diagnostics.update(self._translation_diagnostics)

    def _raise_success_rates(self) -> None:
        """Descend the mean margin from each perturbation that succeeds in some draws only, and keep the better one.

        The search of a random model ends once half of the draws succeed, as when one of two members is fooled.
        """

        def count_failures(indices: Tensor, delta: Tensor) -> Tensor:
            target, signal = self.variants.plain[indices].with_draw_count(1), self.scenario.ball.x[indices] + delta
            return torch.stack([target.margin(signal) >= 0 for _ in range(RATE_DRAW_COUNT)]).sum(0)

        def compute_direction(iterate: Iterate) -> Tensor:
            _, (gradient,) = variant.gradients(
                iterate.signal, lambda reading, batch: variant.goal.margin(reading, variant.y[batch])
            )
            return RATE_MOMENTUM * iterate.direction - normalize_rms(gradient.nan_to_num(0, 0, 0))

        failure_counts = count_failures(
            torch.arange(len(self.scenario), device=self.best.delta.device), self.best.delta
        )
        if len(indices := ((failure_counts > 0) & (failure_counts < RATE_DRAW_COUNT)).nonzero()[:, 0]):
            variant, ball = self.variants.search_targets[0][indices], self.scenario.ball[indices]
            delta = run_projected_gradient(ball, self.best.delta[indices], RATE_STEP_SIZES, compute_direction)
            is_better = count_failures(indices, delta) < failure_counts[indices]
            self.best.delta[indices[is_better]] = delta[is_better]

    def _search_variants(self) -> None:
        self.has_converged = False not in [self._search_variant(variant) for variant in self.variants.search_targets]

    def _search_variant(self, variant: Target, is_blurred: bool = False) -> bool:
        """Search the robust examples with the gradients of ``variant``, and return whether the search converged."""
        if not len(indices := self.robust_indices):
            return True
        ball = self.scenario.ball[indices]
        search = self.variants.create_search(variant[indices], ball, self.scenario.generator, is_blurred=is_blurred)
        has_converged = search.run_within_budget()
        self.skipped_count += search.skipped_count
        self.no_gradient_mask[indices] &= search.no_gradient_mask
        self.never_fooled_mask[indices] &= search.example_radii.isinf()
        self.estimate[indices] = self.estimate[indices].minimum(search.example_estimates)
        self._evaluate_proposals(indices, ball.project(search.get_best_delta()))
        # A success that the original does not confirm has ended the search of its example too early.
        is_unconfirmed = (search.example_radii <= 1) & ~(self.best.margin[indices] < 0)
        if is_unconfirmed.any() and (exact := self.variants.exact_variants.get(variant)) is not None:
            return self._search_variant(exact, is_blurred)
        return has_converged

    def _evaluate_proposals(self, indices: Tensor, delta: Tensor) -> None:
        """Record the margins of ``delta`` on the original model, which alone decides whether an attack succeeded."""
        target = self.variants.create_confirming_variant(self.scenario.target[indices])
        with compare_translations() as diagnostics:
            reading = target.query_model(self.scenario.ball.x[indices] + delta)
        margin = target.goal.margin(reading, target.y)
        if self.variants.has_translation:  # tied votes can decide for a target class
            margin = margin.masked_fill((margin == 0) & target.goal.is_achieved(reading, target.y), -MAX_CLEARANCE)
        self.best.update_best(indices, delta, margin)
        self._translation_diagnostics |= diagnostics

    def _search_hidden_paths(self) -> dict[str, Message]:
        """Search the paths that the variants' gradients miss, and return a diagnostic for every kind that remains."""
        failure, diagnostics = self.variants.unmasking_failure, {}
        try:
            diagnostics = self._search_gates()
        except Exception as error:  # user code under a dispatch mode, or in a branch that only a perturbation takes
            failure = failure or describe_unmasking_error(error)
        return diagnostics | ({failure.code: failure} if failure else {})

    def _search_gates(self) -> dict[str, Message]:
        tracer = TaintTracer(relax_narrow_gates=False)
        needs_relaxation = self.variants.has_hidden_gradient(tracer)
        opaque_operators, unexplored = tracer.opaque_operators, {}
        # A narrow saturation may be flat for examples other than the few that were traced.
        if any(gate.is_active or (gate.kind == "saturation" and not gate.is_wide) for gate in tracer.gates.values()):
            indices, variants = self.robust_indices, self.variants
            needs_confirmation = variants.is_random or variants.has_translation
            confirming = variants.create_confirming_variant(variants.plain[indices]) if needs_confirmation else None
            target, ball = variants.unaccelerated[indices], self.scenario.ball[indices]
            clean_examples = self.scenario.test_set if variants.has_softened_variant else None
            # A quantiser follows the softmax of an integer network. The descent on its logits has crossed both.
            is_output_bypassed = variants.has_translation and variants.reads_logits
            ignored_sites = find_output_saturations(tracer.gates) if is_output_bypassed else ()
            search = GateSearch(target, ball, self.scenario.generator, confirming, clean_examples, ignored_sites)
            self._evaluate_proposals(indices, search.run_search())
            needs_relaxation |= search.has_reachable_gate
            opaque_operators |= search.tracer.opaque_operators
            unexplored = {int(indices[index]): names for index, names in search.unexplored.items()}
        has_switch = any(gate.is_active and gate.is_wide and gate.kind == "switch" for gate in tracer.gates.values())
        for width in RELAXATION_WIDTHS[: 1 + has_switch] if needs_relaxation else ():
            relaxation = TaintTracer(width)
            self.has_converged &= self._search_variant(self.variants.create_traced_variant(relaxation))
            opaque_operators |= relaxation.opaque_operators
        messages = [Message("opaque-operation", operators=sorted(opaque_operators))] if opaque_operators else []
        if names := sorted({name for index in self.robust_indices.tolist() for name in unexplored.get(index, ())}):
            messages.append(Message("unexplored-gate", gates=names))
        return {message.code: message for message in messages}

    def _check_indicators(self) -> dict[str, Message]:
        """Return the diagnostics of the failure indicators that hold for the robust examples."""
        has_no_gradient = self.no_gradient_mask[self.robust_indices]
        messages = [Message("no-gradient", count=has_no_gradient.sum())] if has_no_gradient.any() else []
        if self.has_partial_gradient and not has_no_gradient.all():
            messages.append(Message("partial-gradient"))
        if not self.has_converged:
            messages.append(Message("still-falling"))
        if count := self._count_never_fooled():
            messages.append(Message("never-fooled", count=count))
        return {message.code: message for message in messages}

    def _count_never_fooled(self) -> int:
        """Return the number of sampled examples that resist an attack with no budget, band, channel mask or detector.

        A larger ball does not help to reach a small region, such as a novelty detector's healthy one. An example is
        therefore exempt if some clean signal is in a target class and the gradients reduce the margin.

        The estimates of an annealed search compare margins at different relaxation widths, which hides a small
        reduction. So for a translation, the estimates of this search, which has one width, exempt an example too.
        """
        target, indices = self.scenario.target, self.robust_indices
        is_reachable = target.goal.get_target_mask(target.y)[:, self.scenario.predicted_classes].any(1)
        is_exempt = self.no_gradient_mask | (is_reachable & (self.estimate < NO_PROGRESS_RATIO))
        indices = indices[(self.never_fooled_mask & ~is_exempt)[indices]][:CHECK_SAMPLE_SIZE]
        ball = replace(self.scenario.ball, channels=None, band=None)
        for variant in self.variants.search_targets:
            if len(indices):
                classifier = self.variants.use_translation(variant[indices].without_detector())
                arguments = classifier, ball[indices], ball.x.new_zeros(len(indices))
                search = CandidateSearch(
                    *arguments,
                    self.scenario.generator,
                    False,
                    self.variants.stationary_checks,
                    self.variants.has_translation,
                )
                can_be_exempt = is_reachable[indices] & self.variants.has_translation
                for stage in (*LINEAR_STAGES, *[RESTART_STAGE] * 3):
                    search.run_stage(stage)
                    is_exempt = can_be_exempt & (search.example_estimates < NO_PROGRESS_RATIO)
                    if not (is_pending := search.example_radii.isinf() & ~is_exempt).any():
                        break
                indices = indices[is_pending]
        return len(indices)

    def _sort_robust_indices(self) -> Tensor:
        """Return ``robust_indices`` in ascending order of estimate."""
        return self.robust_indices[self.estimate[self.robust_indices].argsort()]

    def _is_random_search_better(self) -> bool:
        """Return whether random queries reach a margin below the gradients' estimate, by 5% of the clean margin."""
        indices = self._sort_robust_indices()
        indices = indices[:: -(-len(indices) // CHECK_SAMPLE_SIZE)]
        scenario = replace(self.scenario, target=self.variants.plain)[indices]
        random_margin = square.run_square_search(scenario, RANDOM_QUERY_COUNT).margin
        margins = random_margin, scenario.target.margin(scenario.ball.x).to(random_margin), self.best.margin[indices]
        class_count = scenario.target.goal.classes
        random_margin, clean_margin, best_margin = cap_saturated_margins(torch.stack(margins), class_count)
        random_margin = random_margin + 4 * self.variants.estimate_noise_margin(scenario.target, scenario.ball.x)
        predicted_margin = clean_margin * (0.95 - 1 / self.estimate[indices])
        if self.variants.has_translation:  # its estimates are on another scale, and a step function has many minima
            predicted_margin = best_margin.minimum(clean_margin) / 2 - 0.05 * clean_margin
        return bool((random_margin < predicted_margin.clamp(min=0)).any())

    def _escalate_search(self) -> None:
        """Run blurred gradients, transfer and queries, and log the failure indicators that remain."""
        ball, log = self.scenario.ball, self.scenario.log
        if not self.has_converged:
            self._search_variants()
        amplitude = ball.step(torch.ones_like(ball.x).bernoulli_(0.5) - 0.5).abs().mean(0)
        blurred = self.variants.create_blurred_variant(amplitude / 2, self.scenario.generator)
        self._search_variant(blurred, is_blurred=True)
        indices = self._sort_robust_indices()
        self._search_by_queries(indices[:CHECK_SAMPLE_SIZE])
        # Queries are expensive: the other examples get them only after a success, or where gradients are missing.
        has_success, other_indices = len(self.robust_indices) < len(indices), indices[CHECK_SAMPLE_SIZE:]
        if has_success or self.has_partial_gradient or self.no_gradient_mask[other_indices].any():
            self._search_by_queries(other_indices)
        if robust_count := len(self.robust_indices):
            log.diagnostics.update(self._check_indicators())
            if len(indices) - robust_count > count_borderline_examples(len(self.scenario)):
                log.diagnostics["beaten"] = Message("beaten-by-queries", count=len(indices) - robust_count)
        log.notes.append(Message("search-escalated"))

    def _search_by_queries(self, indices: Tensor) -> None:
        if len(indices):
            scenario = replace(self.scenario, target=self.variants.plain)[indices]
            self._evaluate_proposals(indices, run_black_box_search(scenario, start=self.best.delta[indices]).delta)
