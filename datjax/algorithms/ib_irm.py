"""IRM with an information bottleneck (Ahuja et al., 2021): both penalties together."""

from datjax.algorithms import ib_erm, irm
from datjax.algorithms.penalised import from_penalties


class IBIRMParams(irm.IRMParams, ib_erm.IBParams):
    pass


PENALTIES = {"IRM_penalty": irm.INVARIANCE, "IB_penalty": ib_erm.BOTTLENECK}
IB_IRM = from_penalties(IBIRMParams, PENALTIES, check=ib_erm.check)
