//! What becomes of the fields of transformers' `TrainingArguments` and of TRL's `SFTConfig`, `ModelConfig` and
//! `ScriptArguments` that are no flags here, or whose values are written in another way.

mod datasets;

use serde_json::{Map, Value, json};

use self::Rule::{Becomes, Harmless, Only};

/// All keys of the file.
type Fields = Map<String, Value>;
/// Settings of ours. With none, the field has nothing to do.
type Outcome = Result<Vec<(&'static str, Value)>, &'static str>;

#[derive(Clone, Copy)]
pub enum Rule {
    /// No value changes what is learnt, for this reason.
    Harmless(&'static str),
    /// The values, as JSON, that ask for what happens here anyway; and what to use in place of the others.
    Only(&'static str, &'static str),
    /// From its value, with what to give on the command line.
    Becomes(fn(&Value, &Fields) -> Outcome, &'static str),
}

const RULES: &[(&str, Rule)] = &[
    (
        "torch_compile torch_compile_backend torch_compile_mode use_liger_kernel liger_kernel_config attn_implementation tf32 \
         use_cache torch_empty_cache_steps full_determinism gradient_checkpointing_kwargs activation_checkpointing_kwargs \
         bnb_4bit_quant_storage trust_remote_code debug",
        Harmless("the kernels are candle-zero's own"),
    ),
    (
        "logging_strategy logging_steps logging_first_step logging_dir log_on_each_node logging_nan_inf_filter log_level \
         log_level_replica include_num_input_tokens_seen disable_tqdm skip_memory_metrics project trackio_space_id \
         trackio_bucket_id trackio_static_space_id",
        Harmless("every step goes to the output folder's metrics and events"),
    ),
    (
        "per_device_eval_batch_size prediction_loss_only eval_do_concat_batches eval_use_gather_object \
         eval_accumulation_steps include_for_metrics batch_eval_metrics bf16_full_eval fp16_full_eval eval_packing do_eval",
        Harmless("evaluation takes the training's batch size and type, and runs if there is data for it"),
    ),
    (
        "dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor \
         dataloader_multiprocessing_context dataloader_in_order dataset_num_proc dataset_streaming remove_unused_columns \
         label_names preprocessing_num_workers",
        Harmless("all rows are read and tokenised before the first step"),
    ),
    ("padding_free pad_to_multiple_of pad_token length_column_name group_by_length", Harmless("rows are never padded")),
    (
        "ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend ignore_bias_buffers \
         accelerator_config",
        Harmless("the engine runs its own collectives"),
    ),
    (
        "save_only_model save_safetensors enable_jit_checkpoint restore_callback_states_from_checkpoint",
        Harmless("a checkpoint always has all that a resume needs, and a signal writes one"),
    ),
    ("hub_strategy hub_always_push", Harmless("--push-to-hub uploads the model once, at the end")),
    ("hub_token", Harmless("the token comes from HF_TOKEN")),
    ("hub_revision", Only(r#""main""#, "leave it out: uploads go to the main branch")),
    ("do_train lora_task_type", Harmless("the command and the model say what is done")),
    ("local_rank num_gpus", Only("-1", "give --ranks, or start the command with torchrun, mpirun or srun")),
    ("fsdp fsdp_config", Only("false", "give --stage, --shard-group-size and --offload-optimizer")),
    ("parallelism_config", Only("", "give --sequence-parallel-size, --expert-parallel-size or --shard-group-size")),
    ("average_tokens_across_devices", Only("true", "leave it out: the loss is always the mean over all ranks' tokens")),
    ("optim_target_modules", Only("", "give --param-group, or --freeze")),
    ("shuffle_dataset", Harmless("each epoch has a new order, unless --no-shuffle is given")),
    ("eval_delay", Only("0", "leave it out: evaluations follow --eval-steps from the start")),
    (
        "max_prompt_length",
        Only("", "leave it out: prompts are never cut, and --max-length bounds each with its answer"),
    ),
    ("label_smoothing loss_weights", Only("0", "leave it out: the loss is the plain form of one --loss-type")),
    ("disable_dropout", Only("true", "leave it out: an objective that compares passes never drops anything")),
    ("sync_ref_model", Only("false", "leave it out: the reference stays the model of the start")),
    ("datasets", Becomes(datasets::mixture, "give them all as --data")),
    ("dataset_mixer", Becomes(datasets::mixer, "give each as --data SOURCE:weight=X")),
    ("env", Only("", "set those variables in the shell")),
    ("data_seed", Becomes(data_seed, "give --seed, which also keys the order of the rows")),
    ("chat_template", Becomes(chat_template, "")),
    ("dataloader_drop_last", Only("false", "leave it out: an epoch's last step takes the rows that are left")),
    ("ignore_data_skip", Only("false", "leave it out: a resume finds its rows at no cost")),
    ("save_on_each_node", Only("false", "give an --output-dir that all hosts share")),
    ("overwrite_output_dir", Only("false", "give --resume, or another --output-dir")),
    ("do_predict", Only("false", "run `candle-zero predict` afterwards")),
    ("model_revision", Only(r#""main""#, "download that revision, and give its folder as --model")),
    ("model_init_kwargs router_aux_loss_coef", Only("", "write the value into the model's config.json")),
    ("dataset_kwargs", Only("", "leave it out: rows that have `input_ids` are taken as they are")),
    ("dataset_config dataset_config_name", Becomes(|_, _| Ok(Vec::new()), "give --data SOURCE:subset=NAME")),
    ("dataset_train_split", Becomes(|_, _| Ok(Vec::new()), "give --data SOURCE:split=NAME")),
    ("dataset_test_split", Becomes(|_, _| Ok(Vec::new()), "give --eval-data SOURCE:split=NAME")),
    (
        "eos_token",
        Only("", "leave it out: the token that ends the chat template's answers is learnt, and saved as an end"),
    ),
    ("truncation_mode", Only(r#""keep_start""#, "shorten the rows yourself: --max-length keeps their starts")),
    ("packing_strategy", Only(r#""bfd" "bfd_split""#, "give --packing alone, which fills rows best-fit")),
    (
        "assistant_only_loss completion_only_loss",
        Only("true", "set it to true, or give rows of `text`: of chats and pairs, only the answers are learnt"),
    ),
    ("lora_target_parameters", Only("", "name the experts' layers in --lora-target-modules")),
    ("load_in_8bit", Only("false", "give --quantize nf4")),
    ("bnb_4bit_quant_type", Only(r#""nf4""#, "give --quantize nf4")),
    (
        "use_bnb_nested_quant",
        Becomes(
            |own, all| Ok(when(own == false && is_on(all, "load_in_4bit"), "no_double_quant", true)),
            "give --no-double-quant, or leave it out",
        ),
    ),
    ("load_in_4bit", Becomes(|own, _| Ok(when(own == true, "quantize", "nf4")), "give --quantize nf4")),
    ("bf16", Becomes(bf16, "give --dtype bf16")),
    ("fp16", Becomes(|own, _| Ok(when(own == true, "dtype", "f16")), "give --dtype f16")),
    (
        "dtype torch_dtype",
        Becomes(
            |own, all| Ok(when(own != "auto" && !is_on(all, "bf16") && !is_on(all, "fp16"), "dtype", own.clone())),
            "give --dtype",
        ),
    ),
    ("use_cpu", Becomes(|own, _| Ok(when(own == true, "device", "cpu")), "give --device cpu")),
    ("auto_find_batch_size", Becomes(|own, _| Ok(when(own == true, "auto", true)), "give --auto")),
    (
        "activation_checkpointing",
        Becomes(
            |own, all| Ok(when(!has(all, "gradient_checkpointing"), "gradient_checkpointing", own.clone())),
            "give --gradient-checkpointing",
        ),
    ),
    (
        "activation_offloading",
        Becomes(|own, _| Ok(when(own == true, "offload_activations", "cpu")), "give --offload-activations"),
    ),
    ("max_steps", Becomes(|own, _| Ok(when(own != -1, "max_steps", own.clone())), "")),
    ("loss_type", Becomes(|own, _| Ok(when(own != "nll" && own != "chunked_nll", "loss_type", sole(own))), "")),
    ("dataset_name", Becomes(datasets::named, "give --data")),
    ("dataset_text_field", Becomes(|own, _| Ok(when(own != "text", "text_column", own.clone())), "give --text-column")),
    ("max_seq_length", Becomes(|own, _| Ok(when(true, "max_length", own.clone())), "give --max-length")),
    ("train_sampling_strategy", Becomes(sampling, "give --no-shuffle, or leave it out")),
    (
        "save_strategy",
        Becomes(|own, all| strategy(own, "save_steps", all, json!(500)), "give --save-steps or --save-each-epoch"),
    ),
    ("save_steps", Becomes(|own, all| Ok(when(by_steps(all, "save_strategy"), "save_steps", own.clone())), "")),
    ("eval_strategy evaluation_strategy", Becomes(eval_strategy, "give --eval-steps or --eval-each-epoch")),
    (
        "eval_steps",
        Becomes(
            |own, all| {
                Ok(when(
                    by_steps(all, "eval_strategy") && by_steps(all, "evaluation_strategy"),
                    "eval_steps",
                    own.clone(),
                ))
            },
            "",
        ),
    ),
    (
        "resume_from_checkpoint",
        Becomes(resume, "give --resume, which takes the newest checkpoint in the output folder"),
    ),
    ("greater_is_better", Becomes(direction, "leave it out: it follows from --metric-for-best-model")),
    ("report_to", Becomes(report_to, "")),
    ("use_peft", Becomes(use_peft, "give --lora-r")),
    ("lora_r", Becomes(|own, all| of_lora("lora_r", own, all), "")),
    ("use_dora", Becomes(|own, all| of_lora("use_dora", own, all), "")),
    ("use_rslora", Becomes(|own, all| of_lora("use_rslora", own, all), "")),
    ("lora_alpha", Becomes(|own, all| of_lora("lora_alpha", own, all), "")),
    ("lora_dropout", Becomes(|own, all| of_lora("lora_dropout", own, all), "")),
    ("lora_target_modules", Becomes(|own, all| of_lora("lora_target_modules", own, all), "")),
    ("lora_modules_to_save", Becomes(|own, all| of_lora("lora_modules_to_save", own, all), "")),
];

/// The fields that become other settings, and take nothing but true and false.
pub const SWITCHES: [&str; 10] = [
    "use_peft",
    "load_in_4bit",
    "use_bnb_nested_quant",
    "bf16",
    "fp16",
    "use_cpu",
    "auto_find_batch_size",
    "activation_checkpointing",
    "activation_offloading",
    "greater_is_better",
];

/// A setting that a field becomes gives way to these flags, as it does to its own.
pub const RIVALS: [(&str, &str); 7] = [
    ("save_steps", "save_each_epoch"),
    ("save_each_epoch", "save_steps"),
    ("eval_steps", "eval_each_epoch"),
    ("eval_each_epoch", "eval_steps"),
    ("no_double_quant", "quantize"),
    ("lora_r", "adapter"),
    ("lora_dropout", "adapter"),
];

pub fn rule(field: &str) -> Option<Rule> {
    RULES.iter().find(|(names, _)| names.split_whitespace().any(|name| name == field)).map(|(_, rule)| *rule)
}

impl Rule {
    /// What to do in place of giving it as a flag.
    pub fn advice(self) -> String {
        match self {
            Harmless(reason) => format!("leave it out, since {reason}"),
            Only(_, advice) | Becomes(_, advice) => advice.to_owned(),
        }
    }

    /// What it makes of a `value` of the file whose keys are `all`.
    pub fn apply(self, value: &Value, all: &Fields) -> Outcome {
        let is_same = |own: &str| {
            serde_json::from_str::<Value>(own)
                .is_ok_and(|own| own == *value || own.as_f64().is_some_and(|own| value.as_f64() == Some(own)))
        };
        match self {
            Harmless(_) => Ok(Vec::new()),
            Only(..) if is_unset(value) => Ok(Vec::new()),
            _ if value.is_null() => Ok(Vec::new()),
            Only(usual, advice) => usual.split_whitespace().any(is_same).then(Vec::new).ok_or(advice),
            Becomes(settings, _) => settings(value, all),
        }
    }
}

/// As Python's `None`, and the empty values that stand for it.
fn is_unset(value: &Value) -> bool {
    [Value::Null, json!(""), json!([]), json!({})].contains(value)
}

fn has(all: &Fields, key: &str) -> bool {
    all.get(key).is_some_and(|own| !is_unset(own))
}

fn is_on(all: &Fields, key: &str) -> bool {
    all.get(key).is_some_and(|own| own == true)
}

fn when(condition: bool, setting: &'static str, value: impl Into<Value>) -> Vec<(&'static str, Value)> {
    Vec::from_iter(condition.then(|| (setting, value.into())))
}

/// TRL takes a list of losses.
fn sole(value: &Value) -> Value {
    if let Some([only]) = value.as_array().map(Vec::as_slice) { only.clone() } else { value.clone() }
}

/// `dtype` is there the type that the weights are loaded in, and these two say what is computed in.
fn bf16(own: &Value, all: &Fields) -> Outcome {
    let is_said = is_on(all, "fp16") || ["dtype", "torch_dtype"].iter().any(|key| has(all, key) && all[*key] != "auto");
    if own == true && is_on(all, "fp16") {
        return Err("`fp16` is true too, so choose one");
    }
    Ok(if own == true { when(true, "dtype", "bf16") } else { when(!is_said, "dtype", "f32") })
}

fn by_steps(all: &Fields, strategy: &str) -> bool {
    !has(all, strategy) || all[strategy] == "steps"
}

/// YAML reads a bare `no` as false.
fn strategy(own: &Value, steps: &'static str, all: &Fields, usual: Value) -> Outcome {
    match own.as_str() {
        Some("steps") => Ok(when(!has(all, steps), steps, usual)),
        Some("epoch") => {
            Ok(when(true, if steps == "save_steps" { "save_each_epoch" } else { "eval_each_epoch" }, true))
        }
        Some("best") => Err("give --load-best-model-at-end, which saves each new best"),
        _ if own == "no" || own == false => Ok(Vec::new()),
        _ => Err("write no, steps or epoch"),
    }
}

fn eval_strategy(own: &Value, all: &Fields) -> Outcome {
    strategy(own, "eval_steps", all, all.get("logging_steps").filter(|own| own.is_u64()).cloned().unwrap_or(json!(500)))
}

fn data_seed(own: &Value, all: &Fields) -> Outcome {
    let is_the_seed = own == all.get("seed").unwrap_or(&json!(42));
    is_the_seed.then(Vec::new).ok_or("leave it out: --seed also keys the order of the rows")
}

fn chat_template(own: &Value, _: &Fields) -> Outcome {
    match own.as_str() {
        Some(text) if text.contains("{%") || text.contains("{{") => {
            Err("save the template to a file, and write its path")
        }
        _ => Ok(when(true, "chat_template", own.clone())),
    }
}

fn resume(own: &Value, _: &Fields) -> Outcome {
    own.as_bool()
        .map(|on| when(on, "resume", true))
        .ok_or("write true, which takes the newest checkpoint in the output folder")
}

fn direction(own: &Value, all: &Fields) -> Outcome {
    let is_score = all
        .get("metric_for_best_model")
        .and_then(Value::as_str)
        .is_some_and(|name| !name.ends_with("loss") && !name.ends_with("perplexity"));
    if own == is_score {
        Ok(Vec::new())
    } else {
        Err("leave it out: the best model has the lowest loss, or the highest of any other score")
    }
}

fn sampling(own: &Value, _: &Fields) -> Outcome {
    let is_known = own == "random" || own == "sequential";
    is_known
        .then(|| when(own == "sequential", "no_shuffle", true))
        .ok_or("write random or sequential: rows are never padded")
}

fn report_to(own: &Value, _: &Fields) -> Outcome {
    let names = own.as_array().map_or(std::slice::from_ref(own), Vec::as_slice);
    if !names.iter().all(|name| crate::trackers::NAMES.iter().any(|known| name == known)) {
        return Err("write mlflow, wandb, none, or tensorboard, whose events are always written");
    }
    Ok(when(true, "report_to", own.clone()))
}

fn use_peft(own: &Value, all: &Fields) -> Outcome {
    let usual = [("lora_r", json!(16)), ("lora_dropout", json!(0.05))];
    Ok(usual.into_iter().filter(|(key, _)| own == true && !has(all, key)).collect())
}

fn of_lora(setting: &'static str, own: &Value, all: &Fields) -> Outcome {
    Ok(when(all.get("use_peft").is_none_or(|on| on != false), setting, own.clone()))
}
