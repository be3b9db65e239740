//! `candle-zero evaluate`.

use candle_core::{Result, bail};
use candle_zero_train::Scores;
use clap::Args;
use serde_json::Value;

use crate::console::print_result;
use crate::failure::Failure;
use crate::flags::Given;
use crate::inference::RowFlags;

#[derive(Args)]
pub struct Flags {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    rows: RowFlags,
}

pub fn run(flags: &Flags, given: &Given) -> std::result::Result<(), Failure> {
    let (launch, inference) = flags.rows.open(given)?;
    let evaluator = inference.evaluator().map_err(Failure::BadInput)?;
    launch.run(|group| {
        let (engine, model) = inference.load(group)?;
        let scores = evaluator.scores(&engine, &model, flags.rows.per_device_eval_batch_size)?;
        if engine.group().rank() == 0 { print(scores, flags.json) } else { Ok(()) }
    })
}

fn print(Scores { loss, named }: Scores, as_json: bool) -> Result<()> {
    if !loss.is_finite() {
        bail!("the loss is not finite: the weights may be broken, or the activations too large for --dtype f16");
    }
    let mut all =
        [("loss".to_owned(), loss)].into_iter().chain(named).map(|(name, score)| (format!("eval_{name}"), score));
    match as_json {
        true => print_result(Value::from_iter(all)),
        false => all.try_for_each(|(name, score)| print_result(format_args!("{name:26}{score:.6}"))),
    }
}
