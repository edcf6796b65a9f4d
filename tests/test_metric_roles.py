"""The names are those that each library's source logs."""

import pytest

from tensorvitals.core import metric_roles as roles

LOGS = {
    "grpo": "loss grad_norm learning_rate reward reward_std rewards/format/mean kl entropy "
    "frac_reward_zero_std clip_ratio/low_mean clip_ratio/region_mean completions/clipped_ratio",
    "sb3": "rollout/ep_len_mean rollout/ep_rew_mean eval/mean_reward train/approx_kl train/loss "
    "train/clip_fraction train/clip_range train/entropy_loss train/learning_rate train/value_loss",
    "cleanrl": "charts/episodic_length charts/episodic_return charts/learning_rate losses/entropy "
    "losses/value_loss losses/old_approx_kl losses/approx_kl losses/clipfrac",
    "verl": "critic/returns/mean critic/rewards/max critic/score/mean critic/rewards/mean actor/lr "
    "actor/entropy_loss actor/pg_loss actor/ppo_kl actor/kl_loss actor/kl_coef actor/pg_clipfrac "
    "actor/pg_clipfrac_lower actor/grad_norm critic/grad_norm response_length/clip_ratio",
    "dpo": "loss rewards/chosen rewards/margins rewards/accuracies eval_rewards/chosen",
    "reward model": "loss accuracy margin min_reward mean_reward max_reward",
    "detectron2": "loss_cls total_loss loss_box_reg fast_rcnn/cls_accuracy bbox/AP50 bbox/AP lr",
    "yolo": "train/box_loss metrics/precision(B) metrics/mAP50-95(B) val/box_loss val/cls_loss",
    "mmengine": "loss base_lr lr accuracy/top1 accuracy/top5",
    "keras": "loss accuracy val_loss val_aux_loss val_accuracy",
    "speech": "loss cross_entropy eval_loss eval_wer eval_runtime gnorm",
    "training only": "loss accuracy mean_token_accuracy train/mAP lr-SGD-momentum",
    "errors": "valid_top1_error",
    "gan": "lossG lossD",
}


@pytest.mark.parametrize(
    ("role", "expected"),
    [
        (
            roles.reward,
            {
                "grpo": "reward",
                "sb3": "rollout/ep_rew_mean",
                "cleanrl": "charts/episodic_return",
                "verl": "critic/rewards/mean",
            },
        ),
        (
            roles.policy_entropy,
            {
                "grpo": ("entropy", 1),
                "sb3": ("train/entropy_loss", -1),
                "cleanrl": ("losses/entropy", 1),
                "verl": ("actor/entropy_loss", 1),
            },
        ),
        (
            roles.update_kl,
            {"sb3": "train/approx_kl", "cleanrl": "losses/approx_kl", "verl": "actor/ppo_kl"},
        ),
        (roles.reference_kl, {"grpo": "kl", "verl": "actor/kl_loss"}),
        (
            roles.clip_fraction,
            {
                "grpo": "clip_ratio/region_mean",
                "sb3": "train/clip_fraction",
                "cleanrl": "losses/clipfrac",
                "verl": "actor/pg_clipfrac",
            },
        ),
        (roles.zero_advantage_fraction, {"grpo": "frac_reward_zero_std"}),
        (roles.gradient_norm, {"grpo": "grad_norm", "verl": "actor/grad_norm", "speech": "gnorm"}),
        (
            roles.learning_rate,
            {
                "grpo": "learning_rate",
                "sb3": "train/learning_rate",
                "cleanrl": "charts/learning_rate",
                "verl": "actor/lr",
                "detectron2": "lr",
                "mmengine": "lr",
            },
        ),
        (
            roles.validation_metric,
            {
                "detectron2": ("bbox/AP", 1),
                "yolo": ("metrics/mAP50-95(B)", 1),
                "mmengine": ("accuracy/top1", 1),
                "keras": ("val_accuracy", 1),
                "speech": ("eval_wer", -1),
                "errors": ("valid_top1_error", -1),
            },
        ),
        (
            roles.validation_losses,
            {
                "yolo": ("val/box_loss",),
                "keras": ("val_loss",),
                "speech": ("eval_loss",),
            },
        ),
        (roles.has_gan_losses, {"gan": True}),
    ],
)
def test_each_role_is_found_in_the_logs_that_have_it_and_in_no_other(role, expected):
    found = {log: role(names.split()) for log, names in LOGS.items()}
    assert {log: name for log, name in found.items() if name} == expected


@pytest.mark.parametrize(
    ("names", "is_rl"),
    [
        ("loss reward", True),
        ("loss return", True),
        ("loss reward accuracy", True),
        ("loss reward eval_loss frac_reward_zero_std", True),
        ("loss episode_return val_loss", True),
        ("loss reward q_chosen", True),
        ("loss score val_score", False),
        ("loss return val_loss", False),
        ("loss return accuracy", False),
        ("loss mean_reward eval_loss", False),
        ("loss reward reward_margin", False),
        ("loss reward train/margin", False),
        ("loss grad_norm clip_fraction", False),
        (LOGS["dpo"], False),
        (LOGS["reward model"], False),
    ],
)
def test_a_name_that_supervised_runs_also_log_does_not_make_them_rl(names, is_rl):
    assert bool(roles.rl_metric(names.split())) == is_rl


@pytest.mark.parametrize(
    ("log", "loss"),
    [("detectron2", "total_loss"), ("sb3", "train/loss"), ("cleanrl", "losses/value_loss")],
)
def test_the_training_loss_is_the_total_and_not_a_part(log, loss):
    assert roles.training_loss(LOGS[log].split()) == loss
