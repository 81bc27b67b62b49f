"""Calls in the manner of flash-linear-attention (FLA), and what they mean in float64."""

import pytest
import reference
import torch
from comba_cases import packed, states_for
from operators import one_thread
from reference import inputs
from torch.nn.functional import softplus

COMBA_NAMES = ["chunk_comba", "fused_recurrent_comba"]
DELTA_NAMES = ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"]
BASED_NAMES = ["parallel_based", "fused_chunk_based"]
LATER_KEYWORDS = {  # FLA 0.6 has them
    "chunk_indices": torch.zeros(1, 2, dtype=torch.long),
    "disable_recompute": True,
    "max_num_seqs": 2,
    "return_intermediate_states": False,
    "use_graph": True,
}

every_recurrence = pytest.mark.parametrize("name", COMBA_NAMES + DELTA_NAMES)


def layer_arguments(name, length, *, bounds=None, values_per_key=2, **placement):
    """The keywords that FLA's layer gives this function, with K != V and a state to go on from."""
    batch = 1 if bounds else 2
    args = inputs.comba(batch, length, 2, 32, 64, values_per_key=values_per_key, **placement)
    arguments = args._asdict() | {
        "k": 3 * args.k,
        "p": 2 * args.p,
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
        **(packed(args, bounds) if bounds else {"initial_state": states_for(args)}),
    }
    if name in COMBA_NAMES:
        return arguments
    del arguments["p"]
    random, dtype = inputs.Random(args.v.device.type, seed=2), args.v.dtype
    return arguments | {
        "g": random.normal(*args.g.shape, dtype=dtype),
        "beta": random.normal(*args.g.shape, dtype=dtype) - 1,
        "A_log": random.normal(args.g.shape[2], dtype=dtype),
        "dt_bias": random.normal(args.g.shape[2], dtype=dtype) - 3,
        "initial_state": arguments["initial_state"].mT.contiguous(),
        "use_gate_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
        "allow_neg_eigval": True,
        "state_v_first": True,
    }


def exact(name):
    """The float64 counterpart of a function, for calls by keyword."""
    return _exact_comba if name in COMBA_NAMES else _exact_delta_rule


@one_thread()
def _exact_comba(*, use_qk_l2norm_in_kernel=False, read="before_decay", **arguments):
    return reference.comba(**arguments, read=read, l2norm=use_qk_l2norm_in_kernel)


def _exact_delta_rule(
    *,
    g,
    beta,
    initial_state=None,
    use_gate_in_kernel=False,
    A_log=None,
    dt_bias=None,
    use_beta_sigmoid_in_kernel=False,
    allow_neg_eigval=False,
    state_v_first=False,
    **arguments,
):
    def laid_out(state):
        return state.mT if state_v_first and state is not None else state

    if use_gate_in_kernel:
        g = -A_log.double().exp() * softplus(g.double() + (0 if dt_bias is None else dt_bias))
    if use_beta_sigmoid_in_kernel:
        beta = (1 + allow_neg_eigval) * torch.sigmoid(beta.double())
    o, final_state = _exact_comba(
        **arguments,
        p=None,
        g=g,
        beta=beta,
        initial_state=laid_out(initial_state),
        read="after_decay",
    )
    return o, laid_out(final_state)
