//! The `candle-zero` command.

mod allocator;
mod bench;
mod chat;
mod console;
mod doctor;
mod evaluate;
mod export;
mod failure;
mod flags;
mod generate;
mod inference;
mod launch;
mod plan;
mod predict;
#[cfg(feature = "cuda")]
mod processes;
mod push;
mod resolved;
mod signals;
mod trackers;
mod train;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};

use failure::Failure;
use flags::{Given, settings};

/// Fine-tunes language models with weights, gradients and optimizer state sharded over ranks.
#[derive(Parser)]
#[command(name = "candle-zero", version, args_override_self = true)]
enum Command {
    /// Fine-tune a model on a dataset, and write it as a Hub folder
    Train(train::Flags),
    /// Print a model's loss and scores on a dataset
    Evaluate(evaluate::Flags),
    /// Write a model's answer, class, tags, value or embedding for each row of a dataset
    Predict(predict::Flags),
    /// Talk to a model or an adapter
    Chat(chat::Flags),
    /// Write a checkpoint as a Hub folder or as GGUF, or merge an adapter into its base
    Export(export::Flags),
    /// Upload a model or an adapter to the Hub, by default to a private repository
    Push(push::Flags),
    /// Print a model's answer to a prompt
    Generate(generate::Flags),
    /// Time the training step of a workload, with random weights and tokens
    Bench(bench::Flags),
    /// Print what a run would take of memory and disk, from config.json alone
    Plan(plan::Flags),
    /// Print the features of this build, the GPUs and libraries that it finds, and what is missing; check several ranks
    Doctor(doctor::Flags),
    /// Print a script that completes commands and flags in a shell
    Completions { shell: clap_complete::Shell },
}

/// Every flag also has the spelling of transformers' `TrainingArguments`.
fn with_underscores(flag: clap::Arg) -> clap::Arg {
    let names = flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default());
    let spellings: Vec<String> = names.filter(|name| name.contains('-')).map(|name| name.replace('-', "_")).collect();
    flag.aliases(spellings)
}

fn print_completions(shell: clap_complete::Shell, mut program: clap::Command) -> candle_core::Result<()> {
    // Not straight to standard output, where a closed pipe would be a panic.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut program, env!("CARGO_BIN_NAME"), &mut script);
    // clap_complete's script for bash spells the dash of our name in two ways, and then completes no command's flags.
    console::print_result(String::from_utf8_lossy(&script).trim_end().replace("candle__subcmd__zero", "candle__zero"))
}

fn run() -> Result<(), Failure> {
    let program = Command::command().mut_subcommands(|command| {
        let settings = settings::of_command(command.get_name()).into_iter().map(|setting| setting.flag);
        flags::file::with_flag(command.args(settings)).mut_args(with_underscores)
    });
    let arguments = flags::file::expand(&program, std::env::args_os().collect()).map_err(Failure::BadInput)?;
    let matches = match program.clone().try_get_matches_from(arguments) {
        Ok(matches) => matches,
        Err(error) => return Err(Failure::BadInput(flags::foreign::explain(&error).unwrap_or_else(|| error.exit()))),
    };
    flags::file::refuse_addresses(&program, &matches).map_err(Failure::BadInput)?;
    let (name, own) = matches.subcommand().unwrap_or(("", &matches));
    let given = Given { settings: settings::of_command(name), matches: own };
    match Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()) {
        Command::Train(flags) => train::run(flags, &given),
        Command::Evaluate(flags) => evaluate::run(&flags, &given),
        Command::Predict(flags) => predict::run(&flags, &given),
        Command::Chat(flags) => chat::run(&flags, &given),
        Command::Push(flags) => push::run(&flags),
        Command::Export(flags) => export::run(flags),
        Command::Generate(flags) => generate::run(flags, &given),
        Command::Bench(flags) => bench::run(flags, &given),
        Command::Plan(flags) => plan::run(flags, &given),
        Command::Doctor(flags) => doctor::run(&flags),
        Command::Completions { shell } => print_completions(shell, program).map_err(Failure::WhileRunning),
    }
}

fn main() -> ExitCode {
    console::start();
    run().map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}
