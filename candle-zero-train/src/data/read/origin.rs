//! One value of `--data`: where rows come from, which of them, and how often.

use std::fmt;
use std::path::{Path, PathBuf};

use candle_core::{Result, bail};

use super::files::is_data_name;

const FORM: &str = "write SOURCE:subset=NAME,split=NAME,revision=NAME,weight=X, with any of the four";
/// Each repeat takes an entry in memory.
const MAX_WEIGHT: f64 = 1000.0;

/// A file, a folder, an archive or a dataset of the Hub.
#[derive(Clone, Debug, PartialEq)]
pub struct DataOrigin {
    /// Or the Hub's id.
    pub path: PathBuf,
    /// The configuration.
    pub subset: Option<String>,
    /// By default the one that the rows are wanted for.
    pub split: Option<String>,
    /// A branch, a tag or a commit.
    pub revision: Option<String>,
    /// How often an epoch takes each row.
    pub weight: f64,
}

impl DataOrigin {
    /// A file that exists is taken by its whole name, whatever that looks like.
    pub fn parse(given: &Path) -> Result<Self> {
        let mut own = Self { path: given.to_owned(), subset: None, split: None, revision: None, weight: 1.0 };
        let text = given.to_str().filter(|_| !given.exists()).unwrap_or_default();
        // The path itself may have a colon or an equals sign, as the folders of a partitioned dataset do.
        let after_a_path =
            text.rmatch_indices(':').map(|(at, _)| at).find(|&at| at > 1 && Path::new(&text[..at]).exists());
        let colon = after_a_path.or(text.find('=').and_then(|equals| text[..equals].rfind(':')).filter(|&at| at > 0));
        let Some(colon) = colon.filter(|&colon| !text[colon + 1..].starts_with(['/', '\\'])) else { return Ok(own) };
        let mut weight = None;
        own.path = text[..colon].into();
        for option in text[colon + 1..].split(',') {
            let Some((key, value)) = option.split_once('=').filter(|(_, value)| !value.trim().is_empty()) else {
                bail!("{text}: {FORM}")
            };
            let value = value.trim().to_owned();
            let place = match &*key.trim().to_lowercase() {
                "subset" | "config" | "name" => &mut own.subset,
                "split" if value.contains('[') => bail!("{text}: a split takes no slice: for a tenth, add ,weight=0.1"),
                "split" => &mut own.split,
                "revision" => &mut own.revision,
                "weight" => &mut weight,
                other => bail!("{text}: a source has no `{other}`: {FORM}"),
            };
            if place.replace(value).is_some() {
                bail!("{text}: `{}` is given twice: for two parts, give the source twice", key.trim())
            }
        }
        own.weight = match weight.map_or(Ok(1.0), |own| own.parse()) {
            Ok(weight) if weight > 0.0 && weight <= MAX_WEIGHT => weight,
            _ => bail!("{text}: a weight must be a number above 0 and at most {MAX_WEIGHT}"),
        };
        Ok(own)
    }

    /// Unless a revision is given, what may be a mistyped path is never sent to the Hub.
    pub fn hub_id(&self) -> Option<&str> {
        let id = self.path.to_str().filter(|id| candle_zero_models::is_hub_id(id) && !self.path.exists())?;
        let (owner, name) = id.split_once('/')?;
        (self.revision.is_some() || !(Path::new(owner).exists() || is_data_name(name))).then_some(id)
    }
}

impl fmt::Display for DataOrigin {
    /// As it can be given.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let weight = (self.weight != 1.0).then(|| self.weight.to_string());
        let all = [("subset", &self.subset), ("split", &self.split), ("revision", &self.revision), ("weight", &weight)];
        let options = Vec::from_iter(all.iter().filter_map(|(key, value)| Some(format!("{key}={}", value.as_ref()?))));
        write!(f, "{}{}{}", self.path.display(), if options.is_empty() { "" } else { ":" }, options.join(","))
    }
}
