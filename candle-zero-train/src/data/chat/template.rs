//! Renders a model's chat templates as transformers does.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::SystemTime;

use candle_core::{Error, Result};
use candle_zero_models::ModelFolder;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, Value};

use super::shape::Input;
use super::tojson::{template_value, tojson};
use crate::data::{Record, RowResult};

const NAME: &str = "template";
/// What a `{% generation %}` block writes on either side of its text. Unicode sets this character aside for such use.
const BLOCK_EDGE: &str = "\u{fdd0}generation\u{fdd0}";
/// The variables that the chat itself sets.
const RESERVED: [&str; 4] = ["messages", "tools", "documents", "add_generation_prompt"];
const MAX_TAG_BYTES: usize = 40;

/// Fails if a user's variables would replace one that the chat sets. The error goes on from their name.
pub(in crate::data) fn check_variables(variables: &Record) -> RowResult<()> {
    match RESERVED.iter().find(|name| variables.contains_key(**name)) {
        Some(name) => Err(format!("cannot set `{name}`, which each chat sets for itself")),
        None => Ok(()),
    }
}

/// Those of a model's templates that transformers chooses by itself.
pub(in crate::data) struct Templates {
    pub(super) default: Option<Template>,
    pub(super) tool_use: Option<Template>,
}

impl Templates {
    /// `None` if the model has no template. `special_tokens` maps names such as `bos_token` to their text.
    pub fn open(
        model: &ModelFolder,
        special_tokens: &BTreeMap<String, String>,
        time: SystemTime,
    ) -> Result<Option<Self>> {
        let sources = model.chat_templates()?;
        let compile = |name: &str| {
            let Some((source, file)) = sources.get(name) else { return Ok(None) };
            let invalid = |error| Error::msg(format!("{}: the chat template is invalid: {error}", file.display()));
            Template::compile(source, special_tokens, time).map(Some).map_err(invalid)
        };
        let templates = Self { default: compile("default")?, tool_use: compile("tool_use")? };
        Ok(Some(templates).filter(|_| !sources.is_empty()))
    }
}

pub(super) struct Template {
    environment: Environment<'static>,
    tags: Vec<String>,
}

pub(super) struct Rendered {
    pub text: String,
    /// The bytes of `text` that `{% generation %}` blocks wrote.
    pub generated: Vec<Range<usize>>,
}

impl Template {
    fn compile(
        source: &str,
        special_tokens: &BTreeMap<String, String>,
        time: SystemTime,
    ) -> std::result::Result<Self, minijinja::Error> {
        let failure = |message: String| minijinja::Error::new(ErrorKind::InvalidOperation, message);
        // A chat is rendered several times and the results are compared, so the clock must stand still.
        let now = jiff::Zoned::try_from(time).map_err(|error| failure(error.to_string()))?;

        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        super::python::add_to(&mut environment);
        environment.add_filter("tojson", tojson);
        environment.add_filter("generation", |text: &str| format!("{BLOCK_EDGE}{text}{BLOCK_EDGE}"));
        environment.add_function("raise_exception", move |message: String| Err::<String, _>(failure(message)));
        environment.add_function("strftime_now", move |format: &str| {
            jiff::fmt::strtime::format(format, &now).map_err(|error| failure(error.to_string()))
        });
        for (name, text) in special_tokens {
            environment.add_global(name.clone(), text.as_str());
        }
        // Jinja reads every kind of line end in its source as "\n".
        environment
            .add_template_owned(NAME, generation_as_filter(&source.replace("\r\n", "\n").replace('\r', "\n")))?;
        Ok(Self { environment, tags: tags(source) })
    }

    /// A template cannot write a variable or a key that its source does not name.
    pub fn mentions(&self, name: &str) -> bool {
        let Ok(template) = self.environment.get_template(NAME) else { return false };
        let source = template.source();
        let is_letter = |c: char| c.is_alphanumeric() || c == '_';
        let is_whole =
            |at: usize| !source[..at].ends_with(is_letter) && !source[at + name.len()..].starts_with(is_letter);
        source.match_indices(name).any(|(at, _)| is_whole(at))
    }

    /// All in its source that looks like `</think>` or `[THINK]`.
    pub fn tags(&self) -> &[String] {
        &self.tags
    }

    /// Renders the first `len` messages.
    pub fn render(&self, input: &Input, len: usize, variables: &Record, asks: bool) -> RowResult<Rendered> {
        let list = |items: &[serde_json::Value]| items.iter().map(template_value).collect::<Value>();
        let optional = |items: &Option<Vec<_>>| items.as_deref().map_or(Value::from(()), list);
        let own = [list(&input.messages[..len]), optional(&input.tools), optional(&input.documents), asks.into()];
        let given = variables.iter().map(|(name, value)| (name.as_str(), template_value(value)));
        let variables = Value::from_pairs(given.chain(RESERVED.into_iter().zip(own)));
        let marked = (self.environment.get_template(NAME).and_then(|template| template.render(variables)))
            .map_err(|error| format!("the chat template refuses this chat: {error}"))?;
        let mut rendered = Rendered { text: String::with_capacity(marked.len()), generated: Vec::new() };
        for (index, piece) in marked.split(BLOCK_EDGE).enumerate() {
            let start = rendered.text.len();
            rendered.text.push_str(piece);
            if index % 2 == 1 {
                rendered.generated.push(start..rendered.text.len());
            }
        }
        Ok(rendered)
    }
}

fn tags(source: &str) -> Vec<String> {
    let tag = |(at, opening): (usize, &str)| {
        let end = source[at + 1..].find(|c: char| c.is_whitespace() || "<>[]'\"".contains(c))? + at + 1;
        let (tag, closing) = (source.get(at..=end)?, if opening == "<" { '>' } else { ']' });
        let is_named = tag.contains(|c: char| if opening == "<" { c.is_alphabetic() } else { c.is_uppercase() });
        (tag.ends_with(closing) && is_named && tag.len() <= MAX_TAG_BYTES).then(|| tag.to_owned())
    };
    let mut tags: Vec<_> = source.match_indices(['<', '[']).filter_map(tag).collect();
    tags.sort();
    tags.dedup();
    tags
}

/// minijinja has no custom tags, so transformers' `{% generation %}` block becomes a filter block.
fn generation_as_filter(source: &str) -> String {
    let rewrite = |piece: &str| {
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation") => piece.replacen("generation", "filter generation", 1),
            Some("endgeneration") => piece.replacen("endgeneration", "endfilter", 1),
            _ => piece.to_owned(),
        }
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}
