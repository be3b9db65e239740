//! What Python's Jinja gives a template, and minijinja does not.

use minijinja::value::{Kwargs, ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use minijinja_contrib::{filters, pycompat};

pub(super) fn add_to(environment: &mut Environment<'_>) {
    minijinja_contrib::add_to_environment(environment);
    environment.set_unknown_method_callback(method);
    environment.add_filter("truncate", truncate);
    // These two follow Python's types.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| value.is_undefined() || value.len().is_some());
}

/// minijinja's own takes the length only by name.
fn truncate(state: &mut State, text: &Value, length: Option<Value>, named: Kwargs) -> Result<Value, Error> {
    let named = named.args().map(|name| named.peek::<Value>(name).map(|value| (name, value)));
    filters::truncate(state, text, named.chain(length.map(|length| Ok(("length", length)))).collect::<Result<_, _>>()?)
}

fn method(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    let absent = || Error::new(ErrorKind::InvalidOperation, "`index` does not find its argument");
    Ok(match (value.as_str(), name, args.first().and_then(Value::as_str)) {
        (Some(text), "removeprefix", Some(part)) => text.strip_prefix(part).unwrap_or(text).into(),
        (Some(text), "removesuffix", Some(part)) => text.strip_suffix(part).unwrap_or(text).into(),
        (Some(text), "partition", Some(part)) => {
            Value::from_iter(text.split_once(part).map_or([text, "", ""], |(before, after)| [before, part, after]))
        }
        (Some(text), "rpartition", Some(part)) => {
            Value::from_iter(text.rsplit_once(part).map_or(["", "", text], |(before, after)| [before, part, after]))
        }
        (Some(text), "rsplit", Some(_)) => {
            let (part, splits): (&str, Option<i64>) = from_args(args)?;
            let most = splits.and_then(|splits| usize::try_from(splits).ok()).map_or(usize::MAX, |splits| splits + 1);
            text.rsplitn(most, part).collect::<Vec<_>>().into_iter().rev().collect()
        }
        (Some(text), "index", Some(part)) if args.len() == 1 => {
            text[..text.find(part).ok_or_else(absent)?].chars().count().into()
        }
        (None, "index", _) if args.len() == 1 => {
            value.try_iter()?.position(|item| item == args[0]).ok_or_else(absent)?.into()
        }
        // A template cannot change a list or an object, so it is its own copy.
        (None, "copy", _) if [ValueKind::Seq, ValueKind::Map].contains(&value.kind()) => value.clone(),
        _ => pycompat::unknown_method_callback(state, value, name, args)?,
    })
}
