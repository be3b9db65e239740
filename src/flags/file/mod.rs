//! `--config FILE`: a file's keys become flags, by clap's own definitions of them.

mod document;
mod json;
mod translate;
mod yaml;

use std::any::TypeId;
use std::error::Error as _;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use candle_core::{Error, Result};
use clap::error::{ContextKind, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};
use serde_json::Value;

use self::document::{Fault, Node};

const FLAG: &str = "config";
const NESTED: &str = "cannot hold other keys: write every setting at the top level";

/// Adds the flag to a command that takes `train`'s.
pub fn with_flag(command: Command) -> Command {
    let help = "A TOML, YAML or JSON file with any of these flags as keys; flags that are given win";
    let flag = Arg::new(FLAG).long(FLAG).value_name("FILE").value_parser(clap::value_parser!(PathBuf)).help(help);
    if find(&command, "learning-rate").is_some() { command.arg(flag.help_heading(None)) } else { command }
}

/// The ids of the flags that the user set, as opposed to those that have their default.
pub fn given(matches: &ArgMatches) -> Vec<&str> {
    let ids = matches.ids().map(clap::Id::as_str);
    ids.filter(|id| matches.value_source(id) == Some(ValueSource::CommandLine)).collect()
}

/// The program's arguments, with the file's keys among them.
pub fn expand(program: &Command, mut arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    expand_homes(program, &mut arguments)?;
    let switched_off = read_switches(program, &mut arguments);
    // Required flags may be in the file. Whatever else is wrong, the real parse finds again.
    let Ok(matches) = program.clone().ignore_errors(true).try_get_matches_from(&arguments) else {
        return Ok(arguments);
    };
    if let Some((name, matches)) = matches.subcommand()
        && let Some(command) = program.find_subcommand(name)
        && let Ok(Some(path)) = matches.try_get_one::<PathBuf>(FLAG)
    {
        let file = File { program, command, path, given: [given(matches), switched_off].concat() };
        // At the end, where a flag with an optional value cannot take a positional argument for it.
        let end = arguments.iter().position(|argument| argument == "--").unwrap_or(arguments.len());
        arguments.splice(end..end, file.flags()?.into_iter().map(OsString::from));
    }
    Ok(arguments)
}

/// Takes a `true` or `false` from behind each switch, and in the second case the switch too. Returns the ids of those.
fn read_switches<'a>(program: &'a Command, arguments: &mut Vec<OsString>) -> Vec<&'a str> {
    let Some(command) = arguments.get(1).and_then(|name| program.find_subcommand(name)) else { return Vec::new() };
    let (mut rest, mut off) = (std::mem::take(arguments).into_iter().peekable(), Vec::new());
    let truth = |word: &str| word.to_lowercase().parse::<bool>().ok();
    while let Some(argument) = rest.next_if(|argument| argument != "--") {
        let text = argument.to_str().and_then(|text| text.strip_prefix("--")).unwrap_or_default();
        let (name, joined) = text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value)));
        let switch = find(command, name).filter(|flag| matches!(flag.get_action(), ArgAction::SetTrue));
        let mut apart = || rest.next_if(|next| next.to_str().and_then(truth).is_some())?.to_str().and_then(truth);
        match switch.and_then(|flag| Some((flag, if let Some(word) = joined { truth(word) } else { apart() }?))) {
            Some((_, true)) => arguments.push(format!("--{name}").into()),
            Some((flag, false)) => {
                let is_it =
                    |own: &OsString| own.to_str().and_then(|own| find(command, own.strip_prefix("--")?)) == Some(flag);
                arguments.retain(|earlier| !is_it(earlier));
                off.push(flag.get_id().as_str());
            }
            None => arguments.push(argument),
        }
    }
    arguments.extend(rest);
    off
}

/// A shell leaves the `~` of `--output-dir=~/run` as it is.
fn expand_homes(program: &Command, arguments: &mut [OsString]) -> Result<()> {
    let Some(command) = arguments.get(1).and_then(|name| program.find_subcommand(name)) else { return Ok(()) };
    for argument in arguments.iter_mut().take_while(|argument| *argument != "--") {
        if let Some((name, path)) = argument.to_str().and_then(|text| text.strip_prefix("--")?.split_once('='))
            && find(command, name).is_some_and(takes_path)
        {
            let path = with_home(path).map_err(|reason| Error::msg(format!("--{name} {reason}")))?;
            *argument = format!("--{name}={path}").into();
        }
    }
    Ok(())
}

/// An address would become a folder's name, and its password a part of messages and of the report.
pub fn refuse_addresses(program: &Command, matches: &ArgMatches) -> Result<()> {
    let Some((name, matches)) = matches.subcommand() else { return Ok(()) };
    let has_address = |flag: &&Arg| {
        let mut values = matches.get_raw(flag.get_id().as_str()).into_iter().flatten();
        values.any(|value| candle_zero_train::is_address(&value.to_string_lossy()))
    };
    let flags = program.find_subcommand(name).into_iter().flat_map(Command::get_arguments);
    let Some(flag) = flags.filter(|flag| takes_path(flag)).find(has_address) else { return Ok(()) };
    let name = flag.get_long().map_or(flag.get_id().to_string(), |name| format!("--{name}"));
    Err(Error::msg(format!("{name} is an address, but only files and folders of this machine can be read and written")))
}

fn with_home(path: &str) -> std::result::Result<String, String> {
    match shellexpand::tilde(path) {
        path if path.starts_with('~') => {
            Err("starts with a `~` that is not your home: write the whole path".to_owned())
        }
        path => Ok(path.into_owned()),
    }
}

fn has_value_name(flag: &Arg, word: &str) -> bool {
    flag.get_value_names().unwrap_or_default().iter().any(|name| name.split(['_', '|']).any(|part| part == word))
}

fn takes_path(flag: &Arg) -> bool {
    flag.get_value_parser().type_id() == TypeId::of::<PathBuf>()
        || has_value_name(flag, "DIR")
        || has_value_name(flag, "FILE")
}

fn find<'a>(command: &'a Command, key: &str) -> Option<&'a Arg> {
    let names = |flag: &'a Arg| flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default());
    command.get_arguments().find(|flag| names(flag).any(|name| name == key))
}

struct File<'a> {
    program: &'a Command,
    command: &'a Command,
    path: &'a Path,
    given: Vec<&'a str>,
}

impl File<'_> {
    fn flags(&self) -> Result<Vec<String>> {
        let path = self.path.display();
        let place = |line: Option<usize>| line.map_or(path.to_string(), |line| format!("{path}, line {line}"));
        let entries = document::read(self.path)
            .and_then(|entries| translate::translate(entries, &self.given, &path))
            .map_err(|Fault(line, reason)| Error::msg(format!("{}: {reason}", place(line))))?;

        let (mut flags, mut seen) = (Vec::new(), Vec::new());
        for entry in &entries {
            let (place, key, value) = (place(Some(entry.line)), &entry.key, &entry.value);
            let refuse = |reason: String| Error::msg(format!("{place}: `{}` {reason}", entry.name()));
            let Some(flag) = find(self.command, key).filter(|flag| flag.get_id() != FLAG) else {
                // So that one file serves all commands.
                if key != FLAG
                    && self.program.get_subcommands().any(|other| find(other, FLAG).and(find(other, key)).is_some())
                {
                    tracing::warn!("{place}: `{key}` has no effect: `{}` does not take it", self.command.get_name());
                    continue;
                }
                return Err(refuse(if matches!(value, Node::Mapping(_)) {
                    NESTED.to_owned()
                } else {
                    self.unknown(key)
                }));
            };
            if seen.contains(&flag.get_id()) {
                return Err(refuse("is set twice, under two names".into()));
            }
            seen.push(flag.get_id());
            let words = self.words(flag, value).map_err(refuse)?;
            if !self.given.contains(&flag.get_id().as_str()) {
                flags.extend(words);
            }
        }
        Ok(flags)
    }

    /// What clap has against these words, other than that more are needed.
    fn refusal(&self, words: &[String]) -> Option<clap::Error> {
        let error = self.command.clone().no_binary_name(true).try_get_matches_from(words).err();
        error.filter(|error| error.kind() != ErrorKind::MissingRequiredArgument)
    }

    fn unknown(&self, key: &str) -> String {
        let error = self.refusal(&[format!("--{}=", key.to_lowercase().replace(['_', ' '], "-"))]);
        let similar = error.as_ref().and_then(|error| error.get(ContextKind::SuggestedArg)).map(ToString::to_string);
        let other_case = find(self.command, &key.to_lowercase()).and_then(Arg::get_long).filter(|&name| name != FLAG);
        match other_case.or(similar.as_deref()) {
            Some(name) => {
                format!("is not a setting: did you mean `{}`?", name.trim_start_matches('-').replace('-', "_"))
            }
            None => format!("is not a setting: `candle-zero {} --help` lists them", self.command.get_name()),
        }
    }

    /// What one would type for this value.
    fn words(&self, flag: &Arg, value: &Node) -> std::result::Result<Vec<String>, String> {
        match value {
            // As Python's `None`: the default.
            Node::Scalar(_, Value::Null) => Ok(Vec::new()),
            Node::Mapping(_) if has_value_name(flag, "JSON") => self.word(flag, &Node::of(value.to_json().to_string())),
            Node::Mapping(entries) if has_value_name(flag, "KEY=VALUE") => {
                let pairs = entries.iter().map(|entry| match &entry.value {
                    Node::Scalar(text, _) => Ok(Node::of(format!("{}={text}", entry.key))),
                    _ => Err("must give each of its keys one value".to_owned()),
                });
                self.words(flag, &Node::List(pairs.collect::<std::result::Result<_, _>>()?))
            }
            Node::List(items) if matches!(flag.get_action(), ArgAction::Append) => {
                let words = items.iter().map(|item| self.word(flag, item));
                words.collect::<std::result::Result<Vec<_>, _>>().map(|words| words.concat())
            }
            single => self.word(flag, single),
        }
    }

    /// The word for one value, or none for a switch that is off. Each is checked alone, since the real parse could not
    /// say which line a bad value is from.
    fn word(&self, flag: &Arg, node: &Node) -> std::result::Result<Vec<String>, String> {
        let (text, value) = match node {
            Node::Scalar(_, Value::Null) => return Err("has an empty item".to_owned()),
            Node::Scalar(text, value) => (text, value),
            Node::List(_) => return Err("cannot be a list".to_owned()),
            Node::Mapping(_) => return Err(NESTED.to_owned()),
        };
        let name = flag.get_long().unwrap_or_default();
        let bare = value.as_bool().map(|on| Vec::from_iter(on.then(|| format!("--{name}"))));
        if !flag.get_action().takes_values() {
            return bare.ok_or_else(|| "must be true or false, without quotes".to_owned());
        }
        let with_value = |text: &str| {
            let words = vec![format!("--{name}={text}")];
            self.refusal(&words).map_or(Ok(words), Err)
        };
        let text = if takes_path(flag) { with_home(text)? } else { text.clone() };
        // Such as `true` for `yes`, `1000` for `1e3`, and a choice without the spaces round it.
        let plainly = value.as_f64().map(|number| number.to_string()).or(value.as_bool().map(|on| on.to_string()));
        let plainly = plainly.unwrap_or_else(|| text.trim().to_owned());
        let may_stand_alone = flag.get_num_args().is_some_and(|count| count.min_values() == 0);
        with_value(&text).or_else(|error| {
            let words = with_value(&plainly).ok().or(bare.filter(|_| may_stand_alone));
            words.ok_or_else(|| format!("is refused: {}", reason(&error, &text, value)))
        })
    }
}

/// What clap has against a value. Only a number is repeated, since text may be a secret under the wrong key.
fn reason(error: &clap::Error, text: &str, value: &Value) -> String {
    /// Shorter text is no secret, and would be found in any sentence.
    const SHORTEST_SECRET: usize = 6;
    let invalid = if value.is_number() { format!("invalid value '{text}'") } else { "invalid value".to_owned() };
    let choices = error.get(ContextKind::ValidValue).map(ToString::to_string).filter(|choices| !choices.is_empty());
    match (choices, error.source().map(ToString::to_string)) {
        (Some(choices), _) => format!("{invalid} [possible values: {choices}]"),
        (None, Some(reason)) if value.is_number() => format!("{invalid}: {reason}"),
        (None, Some(reason)) => {
            let parts = text.split([',', '=', ':', '"']).filter(|part| part.len() >= SHORTEST_SECRET);
            format!("{invalid}: {}", parts.fold(reason, |reason, part| reason.replace(part, "…")))
        }
        (None, None) if text.is_empty() => "it is empty".to_owned(),
        (None, None) => invalid,
    }
}
