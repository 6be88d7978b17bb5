"""Holds a whole set of cases to a budget."""

from collections.abc import Sequence

from omni_core import SetupError
from omni_parity.budget import Budget, over_the_set, overruns, usual_budget
from omni_parity.report.schema import BudgetCheck, CaseReport, Cause, LossyChange, SetupDifference


def declared_changes(setup: list[SetupDifference]) -> list[str]:
    """The lossy transforms that only one side has, if they account for every difference that could be a cause."""
    prefix = "transform."
    lossy = [each for each in setup if each.name.startswith(prefix) and each.is_always_a_cause]
    names = [each.name.removeprefix(prefix) for each in lossy]
    explained = (prefix, "weight.", "the form of", *(f"setting.{name}" for name in names))
    if any(each.is_other_weight or (each.material and not each.name.startswith(explained)) for each in setup):
        return []
    return names


def hold_to_budget(
    cases: Sequence[CaseReport],
    kind: str,
    given: Budget,
    lossy: Sequence[str] = (),
    subject: str = "the change of target",
) -> BudgetCheck | None:
    """Judge the set. If it breaks a limit, so does each case that is beyond that limit, and that is a cause.

    `lossy` names any declared lossy changes, which have a usual budget.
    """
    if not (given or lossy):
        return None
    budget = dict(given or usual_budget(kind))
    # A broken kernel is not charged to the budget. So beside one, only cases that ran with it on the host count.
    has_faulty_op = any(cause.op for case in cases for cause in case.causes)
    measured = []
    for case in cases:
        accuracy = None if has_faulty_op and not case.is_examined else case.mended_accuracy
        if accuracy and budget.keys() <= accuracy.keys():
            measured.append((case, accuracy))
        elif case.verdict == "rounding" and not has_faulty_op:
            case.verdict = "inconclusive"
            case.notes.append("the budget could not be checked, as the accuracy could not be measured")
    if not measured:
        return None

    accuracies = [accuracy for _, accuracy in measured]
    broken = {name: limit for name, limit in budget.items() if overruns({name: limit}, accuracies)}
    if lossy:
        subject = f"the declared lossy change ({', '.join(lossy)})"
    for case, accuracy in measured:
        check = BudgetCheck(accuracy=accuracy, budget=budget, is_within_budget=not overruns(budget, [accuracy]))
        if lossy:
            case.lossy = LossyChange(**dict(check), transforms=list(lossy))
            case.not_checked.append("faults outside torch's ops that the lossy change's budget leaves room for")
        else:
            case.budget = check
        if overruns(broken, [accuracy]):
            evidence = f"{subject} costs too much: {'; '.join(overruns(broken, accuracies))}"
            case.causes.append(Cause(kind="setup" if lossy else "precision", part="budget", evidence=evidence))
            case.verdict = "differs"
    overall = {name: over_the_set(name, [each[name] for each in accuracies]) for name in budget}
    if not broken:
        figures = ", ".join(f"{name} is {overall[name]:.4g} against {limit:g}" for name, limit in budget.items())
        for case, _ in measured:
            case.notes.append(f"{subject} is within its budget: {figures}")
    return BudgetCheck(accuracy=overall, budget=budget, is_within_budget=not broken)


def hold_calls_to_budget(case: CaseReport, budget: Budget) -> BudgetCheck | None:
    """Judge the calls of a script's model together. Each limit holds for the calls that have its measure."""
    if not budget or case.calls is None:
        return None
    overall = {}
    for name in budget:
        values = [call.accuracy[name] for call in case.calls if name in call.accuracy]
        if not values:
            raise SetupError(f"the budget has {name}, which no call of this model gives; use error or cosine")
        overall[name] = over_the_set(name, values)
    excess = overruns(budget, [overall])
    case.budget = BudgetCheck(accuracy=overall, budget=dict(budget), is_within_budget=not excess)
    if excess:
        case.causes.append(
            Cause(kind="precision", part="budget", evidence=f"the calls are too far off: {'; '.join(excess)}")
        )
        case.verdict = "differs"
    return case.budget
