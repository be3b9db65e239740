//! The stored tensors that a model does not read, such as a value head, which its output must hold all the same.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use candle_core::{Result, bail};
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use super::Writer;
use super::bytes::{Bytes, OpenFiles};
use super::{Origin, Source, Stored, Weights};
use crate::files::FileSum;
use crate::names;

/// Tensors that are carried over byte for byte. None of them is worth the trained weights, so one that cannot be read any
/// more is left out, with a notice.
#[derive(Default)]
pub struct Unread(Vec<UnreadTensor>);

pub(crate) struct UnreadTensor {
    pub name: String,
    pub bytes: Bytes,
    dtype: Dtype,
    shape: Vec<usize>,
    sum: FileSum,
}

impl UnreadTensor {
    fn open(name: &str, stored: &Stored, files: &mut OpenFiles) -> Result<Self> {
        if let Some(then) = stored.origin.as_ref().filter(|_| !files.contains_key(&stored.file))
            && Origin::of(&stored.file)?.fingerprint != then.fingerprint
        {
            bail!("the file has changed since it was opened");
        }
        let dtype = if let Source::Safetensors { dtype, .. } = stored.source { dtype } else { stored.dtype.into() };
        let bytes = Bytes::of(stored, files)?;
        Ok(Self { name: name.to_owned(), dtype, shape: stored.shape.dims().to_vec(), sum: bytes.sum()?, bytes })
    }

    /// As if it were the first of a file.
    pub fn info(&self) -> TensorInfo {
        TensorInfo { dtype: self.dtype, shape: self.shape.clone(), data_offsets: (0, self.sum.bytes as usize) }
    }
}

impl Unread {
    /// Of the file in which a checkpoint keeps them.
    pub(crate) const STEM: &str = "unread";

    fn open(tensors: &BTreeMap<String, Stored>) -> Self {
        let mut files = OpenFiles::new();
        let open = |(name, stored): (&String, &Stored)| {
            let notice = |error| tracing::warn!("{name} of {} is not carried over: {error}", stored.file.display());
            UnreadTensor::open(name, stored, &mut files).map_err(notice).ok()
        };
        Self(tensors.iter().filter_map(open).collect())
    }

    /// Those that are still as they were.
    pub(crate) fn intact(&self) -> Vec<&UnreadTensor> {
        let is_intact = |tensor: &&UnreadTensor| {
            let is_intact = tensor.bytes.sum().is_ok_and(|sum| sum == tensor.sum);
            if !is_intact {
                tracing::warn!("{} is not carried over: its file was overwritten after it was loaded", tensor.name);
            }
            is_intact
        };
        self.0.iter().filter(is_intact).collect()
    }

    /// Writes them into a checkpoint's [unfinished folder](crate::Saving::unfinished_folder), so that it gives the whole
    /// model without its source.
    pub fn add_to_checkpoint(&self, folder: &Path) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        Writer::create(folder, Self::STEM, std::iter::empty(), self, usize::MAX)?.finish(folder, Self::STEM)
    }
}

impl Weights {
    /// The stored tensors other than those in `read` and the second names of tied ones, whose values would be stale.
    pub(super) fn beside(&self, read: &[&str]) -> Result<BTreeMap<String, Stored>> {
        let is_outside_layers = |name: &&str| names::indexed_prefix(name).is_none();
        let (tables, read): (Vec<&str>, HashSet<&str>) =
            (read.iter().copied().filter(is_outside_layers).collect(), read.iter().copied().collect());
        let mut unread = BTreeMap::new();
        for (name, stored) in self.stored.iter().flat_map(|all| all.iter()).filter(|(name, _)| !read.contains(&***name))
        {
            // Vectors are often alike by chance, as all zeros or all ones. A tied one lies in its twin's module.
            let may_be_twin = |table: &&&str| {
                stored.shape.rank() > 1
                    || table.rsplit_once('.').is_some_and(|(module, _)| name.starts_with(&format!("{module}.")))
            };
            let mut tied = tables.iter().filter(may_be_twin).map(|table| self.look_tied(name, table));
            if tied.find(|tied| !matches!(tied, Ok(false))).transpose()?.is_none() {
                unread.insert(name.clone(), stored.clone());
            }
        }
        Ok(unread)
    }

    /// A checkpoint's weights, with the unread tensors that it has a `copy` of, or else with those of its source.
    pub(crate) fn with_unread(self, copy: Option<Self>) -> Result<Self> {
        if let Some(copy) = copy {
            return Ok(Self { unread: copy.stored.unwrap_or_default(), ..self });
        }
        let (source, read): (_, Vec<&str>) = (self.at_start(), self.names().collect());
        let mut unread = source.beside(&read)?;
        // The source may be only some of a model's files, and then lack the twin that shows a matrix to be tied.
        let absent = read.iter().filter(|name| source.shape(name).is_none() && names::indexed_prefix(name).is_none());
        for shape in absent.filter_map(|name| self.shape(name)).filter(|shape| shape.rank() > 1) {
            unread.retain(|_, stored| stored.shape != *shape);
        }
        Ok(Self { unread: Arc::new(unread), ..self })
    }

    /// What a model that reads the tensors `read` of these weights is saved with.
    pub(crate) fn unread(&self, read: &[&str]) -> Result<Unread> {
        let mut tensors = (*self.unread).clone();
        tensors.extend(self.at_start().beside(read)?);
        read.iter().for_each(|name| drop(tensors.remove(*name)));
        Ok(Unread::open(&tensors))
    }

    /// What these weights are saved with.
    pub(crate) fn carried(&self) -> Unread {
        Unread::open(&self.unread)
    }

    /// The bytes that the stored tensor `name` takes in its file.
    #[doc(hidden)]
    pub fn stored_bytes(&self, name: &str) -> u64 {
        self.stored(name).map_or(0, |stored| match stored.source {
            Source::Safetensors { bytes, .. } => bytes,
            _ => (stored.shape.elem_count() * stored.dtype.size_in_bytes()) as u64,
        })
    }
}
