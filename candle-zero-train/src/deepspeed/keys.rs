//! Every key that a DeepSpeed file may have, and what becomes of it.

use serde_json::Value;

use Rule::{Inert, Lacking, Old, Only, Sets};
use Type::{Betas, Number, Path, Switch, Whole, Word};

#[derive(Clone, Copy)]
pub(super) enum Type {
    Switch,
    /// Finite and at least 0.
    Number,
    /// A whole number in this range.
    Whole(i64, i64),
    Betas,
    /// One of these, in any letter case.
    Word(&'static str),
    Path,
}

#[derive(Clone, Copy)]
pub(super) enum Rule {
    /// Is applied, unless one of these flags is given. The first is the setting's name here.
    Sets(Type, &'static str),
    /// Has no effect, for this reason. That holds for any keys inside it too.
    Inert(&'static str),
    /// Is refused for this reason, unless it has one of these values.
    Only(&'static str, &'static str),
    /// A block that is refused, unless it says that it is not enabled. The text names what it asks for.
    Lacking(&'static str),
    /// A switch that stands for this key with one of these values: off, on.
    Old(&'static str, [&'static str; 2]),
}

const COUNT: Type = Whole(1, u32::MAX as i64);
const STEPS: Type = Whole(0, u32::MAX as i64);
const PLACE: Type = Word("none cpu nvme");
const BUCKETS: Rule = Inert("weights and gradients travel a whole block at a time; --prefetch sets how far ahead");
const BUFFERS: Rule = Inert("offload sizes, pins and overlaps its own buffers");
const EXACT_SUMS: Rule =
    Inert("gradients are summed in f32, and divided by the count of targets; --reduce-dtype bf16 sends fewer bytes");
pub(super) const ALWAYS_LOGGED: &str =
    "every step goes to metrics.jsonl, and to TensorBoard events in the output folder";
const LOGGING: Rule = Inert(ALWAYS_LOGGED);
const PROFILING: Rule = Inert("--profile times a step, and report.html shows the memory");
const PYTORCH: Rule = Inert("it concerns PyTorch");
const MONITORS: &str = "steps_per_print monitor_config monitor tensorboard csv_monitor wandb comet mlflow swanlab \
                        trackio neptune clearml report_to logging logging_steps logging_dir log_level";
const PROFILERS: &str = "wall_clock_breakdown memory_breakdown flops_profiler comms_logger comms_config timers";
const OPTIMIZER: &str = "optimizer.params";
const SCHEDULER: &str = "scheduler.params";
const ZERO: &str = "zero_optimization";
const OFFLOAD_OPTIMIZER: &str = "zero_optimization.offload_optimizer";
const OFFLOAD_PARAM: &str = "zero_optimization.offload_param";

/// A block, names in it, and their rule. `stage3_` may be left off a name, and `bf16` was called `bfloat16`.
#[rustfmt::skip]
const KEYS: &[(&str, &str, Rule)] = &[
    ("", "train_batch_size", Sets(COUNT, "")),
    ("", "train_micro_batch_size_per_gpu", Sets(COUNT, "per_device_train_batch_size")),
    ("", "gradient_accumulation_steps", Sets(COUNT, "gradient_accumulation_steps")),
    ("", "sequence_parallel_size", Sets(COUNT, "sequence_parallel_size")),
    ("", "gradient_clipping", Sets(Number, "max_grad_norm")),
    ("", "gradient_allreduce_op", Only("mean", "the gradient is always that of the mean loss")),
    ("", "prescale_gradients gradient_predivide_factor communication_data_type fp32_allreduce", EXACT_SUMS),
    ("data_types", "grad_accum_dtype", EXACT_SUMS),
    ("", "seq_parallel_communication_data_type", Inert("activations travel in the type that they are computed in")),
    ("", "sparse_gradients disable_allgather allgather_size", BUCKETS),

    ("optimizer", "type", Sets(Word("Adam AdamW Lion Lamb Muon SGD"), "optim")),
    ("optimizer", "legacy_fusion", PYTORCH),
    (OPTIMIZER, "lr muon_lr", Sets(Number, "learning_rate")),
    (OPTIMIZER, "weight_decay", Sets(Number, "weight_decay")),
    (OPTIMIZER, "betas", Sets(Betas, "")),
    (OPTIMIZER, "eps", Sets(Number, "adam_epsilon")),
    (OPTIMIZER, "adam_w_mode torch_adam nesterov", Sets(Switch, "")),
    (OPTIMIZER, "momentum adam_lr min_coeff max_coeff", Sets(Number, "")),
    (OPTIMIZER, "bias_correction", Only("true", "the moments are always corrected for their bias")),
    (OPTIMIZER, "amsgrad eps_inside_sqrt maximize dampening", Only("false 0", "the optimizers here lack this option")),
    (OPTIMIZER, "max_grad_norm", Only("0", "DeepSpeed no longer takes it either; use `gradient_clipping`")),
    (OPTIMIZER, "ns_method", Inert("Muon always takes the standard Newton-Schulz steps")),
    (OPTIMIZER, "fused foreach set_grad_none fp32_optimizer_states", PYTORCH),
    ("", "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer", Inert("every optimizer works at every stage and place")),

    ("scheduler", "type", Sets(Word("WarmupLR WarmupDecayLR WarmupCosineLR OneCycle LRRangeTest"), "lr_scheduler_type lr_scheduler_kwargs")),
    (SCHEDULER, "warmup_max_lr cycle_max_lr lr_range_test_min_lr", Sets(Number, "learning_rate")),
    (SCHEDULER, "warmup_num_steps", Sets(STEPS, "warmup_steps warmup_ratio")),
    (SCHEDULER, "warmup_type", Sets(Word("log linear"), "")),
    (SCHEDULER, "warmup_min_lr warmup_min_ratio cos_min_ratio lr_range_test_step_rate", Sets(Number, "")),
    (SCHEDULER, "cycle_min_lr cycle_min_mom cycle_max_mom decay_lr_rate decay_mom_rate", Sets(Number, "")),
    (SCHEDULER, "total_num_steps cycle_first_step_size lr_range_test_step_size", Sets(COUNT, "")),
    (SCHEDULER, "cycle_second_step_size cycle_first_stair_count cycle_second_stair_count decay_step_size", Sets(STEPS, "")),
    (SCHEDULER, "cycle_momentum lr_range_test_staircase", Sets(Switch, "")),
    (SCHEDULER, "last_batch_iteration", Only("-1", "a schedule starts with the run, and --resume goes on with it")),

    ("fp16", "enabled", Sets(Switch, "dtype")),
    ("fp16", "loss_scale", Sets(Number, "loss_scale")),
    ("fp16", "initial_scale_power", Sets(Whole(0, 64), "initial_scale_power")),
    ("fp16", "loss_scale_window", Sets(COUNT, "loss_scale_window")),
    ("fp16", "hysteresis", Sets(COUNT, "hysteresis")),
    ("fp16", "consecutive_hysteresis", Sets(Switch, "consecutive_hysteresis")),
    ("fp16", "min_loss_scale", Sets(Number, "min_loss_scale")),
    ("fp16", "auto_cast", PYTORCH),
    ("fp16", "fp16_master_weights_and_grads", Inert("master weights and moments are f32")),
    ("bf16", "enabled", Sets(Switch, "dtype")),
    ("bf16", "bf16_master_weights_and_grads bf16_optimizer_states", Inert("master weights and moments are f32")),
    ("bf16", "check_grad_overflow", Inert("a step whose gradient is not finite is always skipped")),
    ("bf16", "immediate_grad_update", EXACT_SUMS),
    ("", "torch_autocast", Inert("`bf16.enabled` or --dtype sets the type")),
    ("", "amp", Lacking("Apex's mixed precision")),

    ("", ZERO, Old("zero_optimization.stage", ["0", "1"])),
    (ZERO, "stage", Sets(Whole(0, 3), "stage auto")),
    (ZERO, "mics_shard_size", Sets(Whole(-1, u32::MAX as i64), "shard_group_size")),
    (ZERO, "overlap_comm contiguous_gradients reduce_scatter allgather_partitions use_multi_rank_bucket_allreduce \
            round_robin_gradients mics_hierarchical_params_gather stage3_use_all_reduce_for_fetch_params",
        Inert("collectives always run on flat buffers, beside the computation")),
    (ZERO, "reduce_bucket_size allgather_bucket_size sub_group_size stage3_prefetch_bucket_size \
            stage3_param_persistence_threshold stage3_model_persistence_threshold stage3_max_live_parameters \
            stage3_max_reuse_distance stage3_module_granularity_threshold leaf_module", BUCKETS),
    (ZERO, "stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save",
        Inert("the whole model is always saved")),
    (ZERO, "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients zeropp_loco_param",
        Inert("weights and gradients travel unquantized")),
    (ZERO, "zero_hpz_partition_size", Inert("there is no second copy of the weights; --shard-group-size keeps gathers on a host")),
    (ZERO, "ignore_unused_parameters", Inert("a trainable tensor without a gradient is an error, unless it is frozen")),
    (ZERO, "memory_efficient_linear legacy_stage1 override_module_apply log_trace_cache_warnings", PYTORCH),
    (ZERO, "elastic_checkpoint load_from_fp32_weights", Inert("checkpoints hold f32 weights, and open under any layout")),
    ("", "checkpoint", Inert("checkpoints hold f32 weights, and open under any layout")),
    (ZERO, "zenflow", Lacking("ZenFlow")),

    (ZERO, "cpu_offload", Old("zero_optimization.offload_optimizer.device", ["none", "cpu"])),
    (ZERO, "cpu_offload_param cpu_offload_params", Old("zero_optimization.offload_param.device", ["none", "cpu"])),
    (ZERO, "cpu_offload_use_pin_memory", BUFFERS),
    (OFFLOAD_OPTIMIZER, "device", Sets(PLACE, "offload_optimizer auto")),
    (OFFLOAD_OPTIMIZER, "nvme_path", Sets(Path, "nvme_path")),
    (OFFLOAD_OPTIMIZER, "ratio", Sets(Number, "offload_share auto")),
    (OFFLOAD_OPTIMIZER, "pin_memory buffer_count pipeline_read pipeline_write fast_init super_offload cpuadam_cores_perc", BUFFERS),
    (OFFLOAD_PARAM, "device", Sets(PLACE, "offload_param auto")),
    (OFFLOAD_PARAM, "nvme_path", Sets(Path, "nvme_path")),
    (OFFLOAD_PARAM, "pin_memory buffer_count buffer_size max_in_cpu", BUFFERS),
    ("aio", "block_size queue_depth intra_op_parallelism thread_count single_submit overlap_events use_gds", BUFFERS),

    ("activation_checkpointing", "partition_activations", Sets(Switch, "partition_activations auto")),
    ("activation_checkpointing", "cpu_checkpointing", Sets(Switch, "offload_activations auto")),
    ("activation_checkpointing", "contiguous_memory_optimization number_checkpoints",
        Inert("what a recomputed block keeps needs no buffer of its own")),
    ("activation_checkpointing", "synchronize_checkpoint_boundary profile", PROFILING),

    ("", MONITORS, LOGGING),
    ("", PROFILERS, PROFILING),
    ("", "dump_state", Inert("--dry-run prints the resolved settings")),
    ("", "compile graph_harvesting dataloader_drop_last use_data_before_expert_parallelism", PYTORCH),

    ("", "tensor_parallel", Lacking("tensor parallelism")),
    ("", "pipeline", Lacking("pipeline parallelism")),
    ("", "sparse_attention", Lacking("sparse attention")),
    ("", "compression_training quantize_training weight_quantization eigenvalue", Lacking("compression")),
    ("", "curriculum_learning data_efficiency progressive_layer_drop", Lacking("a curriculum")),
    ("", "autotuning elasticity", Lacking("DeepSpeed's own choice of settings")),
    ("", "hybrid_engine nebula", Lacking("a service of DeepSpeed")),
];

/// Every key's full name and rule.
fn all() -> impl Iterator<Item = (String, Rule)> {
    let row = |&(block, names, rule): &'static (&str, &str, Rule)| {
        names.split_whitespace().map(move |name| (format!("{block}.{name}").trim_start_matches('.').to_owned(), rule))
    };
    KEYS.iter().flat_map(row)
}

pub(super) fn is_inside(key: &str, block: &str) -> bool {
    key.strip_prefix(block).is_some_and(|rest| rest.starts_with('.'))
}

/// The table's name for `key`, or for the block that decides it, and the rule.
pub(super) fn find(key: &str) -> Option<(String, Rule)> {
    let key = key.strip_prefix("bfloat16.").map_or(key.to_owned(), |rest| format!("bf16.{rest}"));
    all().find(|(name, rule)| {
        let covers = matches!(rule, Inert(_) | Lacking(_)) && is_inside(&key, name);
        covers || *name == key || name.replace(".stage3_", ".") == key
    })
}

/// Whether `key` is, or lies in, one that only concerns logging, also if that is in the wrong block or has a typo.
pub(super) fn is_logging(key: &str) -> bool {
    let names = || MONITORS.split_whitespace().chain(PROFILERS.split_whitespace()).chain(["dump_state"]);
    let is_name = |part: &str| {
        // As in the flat form of early versions: `tensorboard_enabled`.
        let is_prefix = |name| part.strip_prefix(name).is_some_and(|rest: &str| rest.starts_with('_'));
        names().any(|name| {
            is_prefix(name) || (part.len().abs_diff(name.len()) <= 1 && strsim::osa_distance(name, part) <= 1)
        })
    };
    key.to_lowercase().split('.').any(is_name)
}

/// The key for a message or a report. A comment or a mistyped line may have left a value in it.
pub(super) fn shown(key: &str) -> String {
    let start = key.len() - key.trim_start_matches(['#', '/', ' ']).len();
    key[start..].find(['=', ':', ' ']).map_or(key.to_owned(), |end| format!("{}…", &key[..start + end]))
}

pub(super) fn is_block(key: &str) -> bool {
    all().any(|(name, _)| is_inside(&name, key))
}

/// In lower case and without quotes.
pub(super) fn plain_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_lowercase())
}

pub(super) fn is_one_of(values: &str, value: &Value) -> bool {
    let text = plain_text(value);
    values.split(' ').any(|allowed| allowed == text.trim_end_matches(".0"))
}

/// Whether this key and value say that `block` is not in use.
pub(super) fn turns_off(block: &str, key: &str, value: &Value) -> bool {
    match key.strip_prefix(block) {
        Some("" | ".enabled") => is_one_of("false", value),
        Some(".autotp_size") => is_one_of("0 1", value),
        _ => false,
    }
}

/// The key that was probably meant: one that is spelt almost so, or has this name in another block.
pub(super) fn closest(key: &str) -> Option<String> {
    let key = key.to_lowercase();
    let distance = |name: &str| {
        let edits = [name.to_owned(), name.replace(".stage3_", ".")].map(|name| strsim::osa_distance(&name, &key));
        let is_misplaced = name.ends_with(&format!(".{key}")) || key.ends_with(&format!(".{name}"));
        if is_misplaced { 3 } else { edits[0].min(edits[1]) }
    };
    // No key is nearly so long, and comparing takes time with the length.
    let candidates = all().filter(|_| key.len() < 200).map(|(name, _)| (distance(&name), name));
    candidates.min().filter(|(edits, _)| *edits <= (key.len() / 4).clamp(3, 6)).map(|(_, name)| name)
}
