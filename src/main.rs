//! The `candle-zero` command.

mod bench;
mod console;
mod data_flags;
mod failure;
mod flags;
mod generate;
mod launch;
mod memory_flags;
mod optimizer_flags;
mod plan;
#[cfg(feature = "cuda")]
mod processes;
mod run_flags;
mod train;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};

/// Fine-tunes LLaMA and T5 with weights, gradients and optimizer state sharded over ranks.
#[derive(Parser)]
#[command(name = "candle-zero", version, args_override_self = true)]
enum Command {
    /// Fine-tune a model on a JSON Lines file, and write it as a Hub folder
    Train(train::Flags),
    /// Print a model's answer to a prompt
    Generate(generate::Flags),
    /// Time the training step of a workload, with random weights and tokens
    Bench(bench::Flags),
    /// Print what a run would take of memory and disk, from config.json alone
    Plan(plan::Flags),
}

/// Every flag also has the spelling of transformers' `TrainingArguments`.
fn with_underscores(flag: clap::Arg) -> clap::Arg {
    let names = flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default());
    let spellings: Vec<String> = names.filter(|name| name.contains('-')).map(|name| name.replace('-', "_")).collect();
    flag.aliases(spellings)
}

fn main() -> ExitCode {
    let matches = Command::command().mut_subcommands(|command| command.mut_args(with_underscores)).get_matches();
    let command = Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    console::start();
    let outcome = match command {
        Command::Train(flags) => train::run(flags),
        Command::Generate(flags) => generate::run(flags),
        Command::Bench(flags) => bench::run(flags),
        Command::Plan(flags) => plan::run(flags),
    };
    outcome.map_or_else(failure::Failure::report, |()| ExitCode::SUCCESS)
}
