//! Flags of transformers' `Trainer` and of DeepSpeed's launcher that have another form here. The most similar name,
//! which clap would suggest, is mostly of something else.

use clap::error::{ContextKind, ErrorKind};

const ADVICE: [(&[&str], &str); 8] = [
    (&["bf16"], "give --dtype bf16"),
    (&["fp16"], "give --dtype f16"),
    (&["local_rank", "num_gpus"], "give --ranks, or start the command with torchrun, mpirun or srun"),
    (&["save_strategy"], "give --save-steps"),
    (&["eval_strategy", "evaluation_strategy"], "give --eval-steps"),
    (&["resume_from_checkpoint"], "give --resume, which takes the newest checkpoint in the output folder"),
    (&["per_device_eval_batch_size"], "leave it out, since evaluation takes the training's batch size"),
    (&["logging_steps", "report_to"], "leave it out, since every step goes to the output folder's metrics and events"),
];

/// What to do instead, if `error` is about such a flag.
pub fn explain(error: &clap::Error) -> Option<candle_core::Error> {
    let flag = error.get(ContextKind::InvalidArg).filter(|_| error.kind() == ErrorKind::UnknownArgument)?.to_string();
    let name = flag.trim_start_matches('-').replace('-', "_");
    let (_, advice) = ADVICE.iter().find(|(names, _)| names.contains(&name.as_str()))?;
    Some(candle_core::Error::Msg(format!("there is no flag {flag}: {advice}")))
}
