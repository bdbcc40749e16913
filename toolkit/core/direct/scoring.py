"""A forward pass over a padded batch that the caller has chosen."""

from functools import partial

import numpy as np
from torch import Tensor

from graphswitch.core.kv.pages import Pages
from graphswitch.core.sharing import SharedCore
from graphswitch.models.loaded import LoadedModel

from .logits import logits_of
from .requests import DirectRequests, reusing_scope
from .steps import DirectInputs, DirectSteps, Scored


def score_rows(
    core: SharedCore,
    model: LoadedModel,
    pages: Pages,
    inputs: DirectInputs,
    kept: slice | Tensor | None,
    all_layers: bool,
) -> Scored:
    """Logits are made for the columns that `kept` picks. With None, the output layer does not run."""
    rows, columns = inputs.mask.shape
    if rows > 1 and columns > 1 and not pages.mask.size and not any(inputs.media):  # beams begin as copies of one row
        distinct, copy_of = _distinct_rows(inputs)
        if len(distinct.mask) < rows:
            scored = score_rows(core, model, Pages.empty(pages.cache, len(distinct.mask)), distinct, kept, all_layers)
            hidden = [states[copy_of] for states in scored.hidden]
            return Scored(scored.logits[copy_of], hidden, scored.pages.selected(copy_of))

    if not pages.mask.size and not all_layers and (scope := reusing_scope(core, model, inputs)) is not None:
        return DirectRequests(core, model, inputs, kept, scope).run()
    call = core.in_turn(partial(DirectSteps, core, model, pages, inputs))
    if columns == 1 and inputs.mask.all() and inputs.vectors is None and not any(inputs.media) and not all_layers:
        result = core.in_turn(partial(call.decode, has_head=kept is not None))[:, None]
        return Scored(result if kept is None else result[:, kept], [], call.finished_pages())
    hidden = call.hidden_states(all_layers)
    result = hidden[-1] if kept is None else logits_of(core, model, hidden[-1][:, kept])
    return Scored(result, hidden if all_layers else [], call.finished_pages())


def _distinct_rows(inputs: DirectInputs) -> tuple[DirectInputs, list[int]]:
    """The inputs without repeated rows, and which of those each original row equals."""
    choices = [[inputs.adapter_of(row).choice] for row in range(len(inputs.mask))]
    whole_rows = np.concatenate([inputs.token_ids, inputs.positions, inputs.mask, choices], axis=1)
    _, firsts, copy_of = np.unique(whole_rows, axis=0, return_index=True, return_inverse=True)
    distinct = inputs._replace(
        token_ids=inputs.token_ids[firsts],
        positions=inputs.positions[firsts],
        mask=inputs.mask[firsts],
        adapters=list(map(inputs.adapter_of, firsts)),
    )
    return distinct, copy_of.ravel().tolist()
