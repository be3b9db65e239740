//! A run's resolved settings, as the dry run and the report show them.

use candle_core::{Error, Result};
use candle_zero_train::{DeepSpeedReport, Trainer};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::console::print_result;
use crate::flags::Given;
use crate::flags::values::{Item, one_or_list};
use crate::launch::Launch;

/// Each flag's value under its name, and what follows from them.
pub fn settings(
    flags: &impl Serialize,
    given: &Given,
    launch: Launch,
    trainer: &Trainer,
    deepspeed: DeepSpeedReport,
) -> Map<String, Value> {
    let (config, blueprint) = (trainer.config(), trainer.planner().blueprint());
    let lora = blueprint.lora();
    // Only a switch cannot be a secret.
    let shown = |value: &Value| if value.is_boolean() { value.clone() } else { "(not shown)".into() };
    let variables = config.data_options.chat_template_kwargs.iter().map(|(name, value)| (name.clone(), shown(value)));
    let resolved = json!({
        "data": one_or_list(config.data.iter().map(Item::shown).collect()),
        "chat_template_kwargs": Some(Map::from_iter(variables)).filter(|variables| !variables.is_empty()),
        "device": launch.device,
        "ranks": launch.ranks,
        "dtype": config.zero.dtype.as_str(),
        "save_dtype": config.save_dtype.unwrap_or(config.zero.dtype).as_str(),
        "lora_r": lora.map(|lora| lora.rank),
        "lora_alpha": lora.map(|lora| lora.alpha),
        "lora_dropout": lora.map(|lora| lora.dropout),
        "use_rslora": lora.is_some_and(|lora| lora.use_rslora),
        "use_dora": lora.is_some_and(|lora| lora.use_dora),
        "quantize": blueprint.nf4().map(|_| "nf4"),
        "no_double_quant": blueprint.nf4().is_some_and(|format| !format.double_quant),
        "lora_target_modules": lora.map(|lora| &lora.target_modules),
        "lora_modules_to_save": lora.map(|lora| &lora.modules_to_save),
        "implementation": trainer.implementation().name(),
        "num_train_epochs": config.max_steps.is_none().then_some(config.epochs),
        "max_steps": trainer.total_steps(),
        "global_batch": config.global_batch(),
        "rows": trainer.rows(),
        "rows_cut": trainer.data().row_counts().cut,
        "rows_with_nothing_to_learn": trainer.data().row_counts().nothing_to_learn,
        "parameters": blueprint.parameters(),
        "trainable_parameters": blueprint.trainable_parameters(),
        "deepspeed_keys": Some(deepspeed.keys).filter(|keys| !keys.is_empty()),
    });
    // A path that is not UTF-8 is no reason to refuse a run.
    let flags =
        serde_json::to_value(flags).inspect_err(|error| tracing::warn!("not all settings can be shown: {error}"));
    let sections = [flags.unwrap_or_default(), deepspeed.settings.into(), given.values(config).into(), resolved];
    sections.iter().filter_map(Value::as_object).flat_map(Clone::clone).collect()
}

pub fn print_dry_run(mut settings: Map<String, Value>, trainer: &Trainer, as_json: bool) -> Result<()> {
    let estimate = trainer.planner().estimate(&trainer.config().settings());
    let example = trainer.preview()?;
    if as_json {
        settings.insert("example".to_owned(), example.into());
        settings.extend(
            serde_json::to_value(estimate).map_err(Error::wrap)?.as_object().into_iter().flat_map(Clone::clone),
        );
        return print_result(Value::Object(settings));
    }
    let deepspeed_keys = settings.shift_remove("deepspeed_keys").unwrap_or_default();
    for (name, value) in settings.iter().filter(|(_, value)| !value.is_null()) {
        print_result(format_args!("{name:30}{}", value.as_str().map_or(value.to_string(), str::to_owned)))?;
    }
    if let Some(keys) = deepspeed_keys.as_object() {
        print_result("\nthe DeepSpeed file's keys")?;
        keys.iter()
            .try_for_each(|(key, text)| print_result(format_args!("  {key} = {}", text.as_str().unwrap_or(""))))?;
    }
    print_result(format_args!("\na row as the model sees it, with what it learns ⟦marked⟧\n{example}\n"))?;
    crate::plan::print_estimate(&estimate)
}
