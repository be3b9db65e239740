//! Renders a model's chat template as transformers does.

use std::collections::BTreeMap;
use std::io::ErrorKind::NotFound;
use std::ops::Range;
use std::time::SystemTime;

use candle_core::{Error, Result, bail};
use candle_zero_models::ModelFolder;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, context};
use serde_json::Value;

use super::RowResult;
use super::tojson::tojson;

const NAME: &str = "template";
/// What a `{% generation %}` block writes on either side of its text. Unicode sets this character aside for such use.
const BLOCK_EDGE: &str = "\u{fdd0}generation\u{fdd0}";

pub(super) struct Template {
    environment: Environment<'static>,
}

pub(super) struct Rendered {
    pub text: String,
    /// The bytes of `text` that `{% generation %}` blocks wrote.
    pub generated: Vec<Range<usize>>,
}

impl Template {
    /// The model's default template, if it has one. `special_tokens` maps names such as `bos_token` to their text.
    pub fn open(
        model: &ModelFolder,
        config: &Value,
        special_tokens: &BTreeMap<String, String>,
        time: SystemTime,
    ) -> Result<Option<Self>> {
        let file = model.path().join("chat_template.jinja");
        let (source, file) = match std::fs::read_to_string(&file) {
            Ok(source) => (source, file),
            Err(error) if error.kind() == NotFound => {
                let file = model.path().join("tokenizer_config.json");
                let source = match &config["chat_template"] {
                    Value::Null => return Ok(None),
                    Value::Array(named) => {
                        named.iter().find(|one| one["name"] == "default").map(|one| &one["template"])
                    }
                    source => Some(source),
                };
                match source.and_then(Value::as_str) {
                    Some(source) => (source.to_owned(), file),
                    None => bail!("{}: `chat_template` must be text, or list one named `default`", file.display()),
                }
            }
            Err(error) => bail!("cannot read {}: {error}", file.display()),
        };
        let invalid = |error| Error::msg(format!("{}: the chat template is invalid: {error}", file.display()));
        Self::compile(&source, special_tokens, time).map(Some).map_err(invalid)
    }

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
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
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
        environment.add_template_owned(NAME, generation_as_filter(&source.replace("\r\n", "\n")))?;
        Ok(Self { environment })
    }

    /// A template cannot write a variable or a key that its source does not name.
    pub fn mentions(&self, text: &str) -> bool {
        self.environment.get_template(NAME).is_ok_and(|template| template.source().contains(text))
    }

    /// Whether the template looks `key` up in an object, rather than having it in its prose or its own variables.
    pub fn reads_key(&self, key: &str) -> bool {
        [format!(".{key} "), format!("'{key}'"), format!("\"{key}\"")].iter().any(|text| self.mentions(text))
    }

    pub fn render(&self, messages: &[Value], tools: &Value, add_generation_prompt: bool) -> RowResult<Rendered> {
        let variables = context! {
            messages => Serde(messages),
            tools => Serde(tools),
            documents => (),
            add_generation_prompt,
        };
        let marked = (self.environment.get_template(NAME).and_then(|template| template.render(variables)))
            .map_err(|error| format!("the model's chat template refuses this chat: {error}"))?;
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
