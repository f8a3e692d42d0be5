"""Records TRL's DPO and GRPO losses and gradients on made-up logits. It needs `pip install trl==1.21.0`.

python tests/training/make_trl_outputs.py
"""

import collections
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from trl import DPOTrainer, GRPOConfig, GRPOTrainer
from trl.trainer.utils import nanstd

rng = np.random.default_rng(0)
made = {
    "logits": rng.normal(size=(6, 5, 7)).astype(np.float32),
    "reference": -rng.exponential(2, (6, 5)).astype(np.float32),
    "labels": rng.integers(7, size=(6, 5)),
    "mask": (np.arange(5) < np.array([5, 2, 3, 1, 4, 5])[:, None]).astype(np.int64),
    "rewards": rng.uniform(0, 100, (2, 3)).astype(np.float32),
}
logits, reference, labels, mask, rewards = map(torch.tensor, made.values())
logits.requires_grad_()
log_p = logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]
prompt = torch.zeros(6, 1, dtype=torch.int64)


def trainer(**settings):
    """Stands for all of one but its loss."""
    accelerator = mock.MagicMock(
        device="cpu", num_processes=1, **dict.fromkeys(("gather", "gather_for_metrics"), torch.clone)
    )
    accelerator.reduce = lambda x, **_: x
    logged = collections.defaultdict(lambda: collections.defaultdict(list))
    return mock.MagicMock(accelerator=accelerator, _metrics=logged, aux_loss_enabled=False, _tp_size=1, **settings)


def dpo():
    outputs = SimpleNamespace(log_probs=log_p * mask, entropy=log_p, mean_logits=log_p, is_top1=mask > 0)
    whole, given = torch.hstack([prompt, mask]), (reference * mask).sum(1).chunk(2)
    inputs = dict.fromkeys(("input_ids", "attention_mask", "completion_mask"), whole)
    inputs |= {"ref_chosen_logps": given[0], "ref_rejected_logps": given[1]}
    own = trainer(
        beta=0.1,
        loss_types=["sigmoid"],
        loss_weights=[1.0],
        f_divergence_type="reverse_kl",
        ld_alpha=None,
        use_weighting=False,
    )
    return DPOTrainer._compute_loss(own, lambda **_: outputs, inputs, return_outputs=False)


def grpo():
    usual = {name: field.default for name, field in GRPOConfig.__dataclass_fields__.items()}
    own = trainer(
        args=SimpleNamespace(**usual | {"steps_per_generation": 1}),
        **{
            name: usual[name] for name in ("loss_type", "importance_sampling_level", "top_entropy_quantile", "use_vllm")
        },
        beta=0.04,
        epsilon_low=0.2,
        epsilon_high=0.2,
        off_policy_mask_threshold=None,
        _entropy_bonus_enabled=False,
        current_gradient_accumulation_steps=1,
    )
    own._get_per_token_logps_and_entropies = lambda *_, **__: (log_p, log_p, None)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (nanstd(rewards, dim=1, keepdim=True) + 1e-4)
    inputs = {"prompt_ids": prompt, "prompt_mask": prompt + 1, "completion_ids": labels, "completion_mask": mask}
    inputs |= {"advantages": advantages.ravel(), "ref_per_token_logps": reference, "num_items_in_batch": mask.sum()}
    return GRPOTrainer._compute_loss(own, None, inputs)


for name, loss in {"dpo": dpo(), "grpo": grpo()}.items():
    made |= {f"{name}.loss": loss.item(), f"{name}.gradient": torch.autograd.grad(loss, logits, retain_graph=True)[0]}
np.savez_compressed(Path(__file__).with_name("trl_outputs.npz"), **made)
