//! The flags that each set one field of a [`TrainConfig`].
//!
//! A setting is declared once, in `settings.rs`. Its flag, its key in a file, its help, the default that the help shows
//! and its value in the report all come from that.

use candle_zero_train::TrainConfig;
use clap::{Arg, ArgAction, ArgMatches};
use serde_json::{Map, Value};

use super::values::Item;

pub struct Setting {
    pub flag: Arg,
    pub apply: fn(&ArgMatches, &mut TrainConfig),
    pub value: fn(&TrainConfig) -> Value,
}

/// A field with one value, at most one, or any number of them.
pub trait Field {
    type Item: Item;
    const ACTION: ArgAction = <Self::Item as Item>::ACTION;

    fn of(items: Vec<Self::Item>) -> Self;
    fn value(&self) -> Value;

    fn flag(&self, name: &'static str) -> Arg {
        Self::Item::parsed(Arg::new(name).long(name.replace('_', "-")).action(Self::ACTION))
    }
}

impl<T: Item> Field for T {
    type Item = T;

    fn of(mut items: Vec<T>) -> T {
        items.swap_remove(0)
    }

    fn value(&self) -> Value {
        self.shown()
    }
}

impl<T: Item> Field for Option<T> {
    type Item = T;

    fn of(mut items: Vec<T>) -> Self {
        items.pop()
    }

    fn value(&self) -> Value {
        self.as_ref().map(T::shown).into()
    }
}

impl<T: Item> Field for Vec<T> {
    type Item = T;
    const ACTION: ArgAction = ArgAction::Append;

    fn of(items: Vec<T>) -> Self {
        items
    }

    fn value(&self) -> Value {
        self.iter().map(T::shown).collect()
    }
}

pub fn set<F: Field>(field: &mut F, matches: &ArgMatches, name: &str) {
    if let Some(items) = matches.get_many::<F::Item>(name) {
        *field = F::of(items.cloned().collect());
    }
}

/// `text`, with the default if that says anything.
pub fn help(text: &str, default: impl Into<Value>) -> String {
    match default.into() {
        Value::Number(number) => format!("{} [default: {}]", text.trim(), number.as_f64().unwrap_or_default()),
        Value::String(word) => format!("{} [default: {word}]", text.trim()),
        _ => text.trim().to_owned(),
    }
}

/// A function that gives settings. Each is its help, its name, its value's name, its field, and calls of [`Arg`]'s methods.
/// `or` gives what an empty field stands for, and `as` changes how its value is shown.
macro_rules! settings {
    ($group:ident, $heading:literal: $(
        #[doc = $help:literal]
        $name:ident $($value:literal)? => $($field:ident).+ $(as $shown:ident)? $(or $default:expr)? $(, $call:ident $arguments:tt)*;
    )*) => {
        pub fn $group() -> Vec<Setting> {
            let usual = TrainConfig::new("", "", "");
            vec![$(Setting {
                flag: usual.$($field).+.flag(stringify!($name))
                    .help(help($help, None$(.or(Some(Value::from($default))))?.unwrap_or(usual.$($field).+.value())))
                    .help_heading($heading)$(.value_name($value))?$(.$call $arguments)*,
                apply: |matches, config| set(&mut config.$($field).+, matches, stringify!($name)),
                value: |config| $($shown)?(Field::value(&config.$($field).+)),
            }),*]
        }
    };
}
pub(super) use settings;

/// A command's settings, and the flags that the user gave.
pub struct Given<'a> {
    pub settings: Vec<Setting>,
    pub matches: &'a ArgMatches,
}

impl Given<'_> {
    pub fn has(&self, name: &str) -> bool {
        super::file::given(self.matches).contains(&name)
    }

    /// Leaves the fields whose flags were not given as they are.
    pub fn apply(&self, config: &mut TrainConfig) {
        let given = self.settings.iter().filter(|setting| self.has(setting.flag.get_id().as_str()));
        given.for_each(|setting| (setting.apply)(self.matches, config));
    }

    /// What each setting is in `config`, by its name.
    pub fn values(&self, config: &TrainConfig) -> Map<String, Value> {
        self.settings.iter().map(|setting| (setting.flag.get_id().to_string(), (setting.value)(config))).collect()
    }
}
