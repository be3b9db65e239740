//! Reads what `torch.save` has written as plain data. No class is looked up, and nothing is called.
//!
//! candle's reader loses the order of a dictionary, by which DeepSpeed's flat buffers are laid out.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ::safetensors::Dtype;
use candle_core::{Context, DType, Error, Result, bail};

use super::{Source, Stored};

/// The tensors' values lie outside of it.
const MAX_PICKLE_BYTES: u64 = 64 << 20;

/// Each refers to others by their index.
enum Node {
    Other,
    Number(usize),
    /// A string, or the name of a class.
    Text(String),
    /// A tuple or a list.
    Items(Vec<usize>),
    /// What would be called with what, and the keys and values that it then gets, in turn. A dictionary has only those.
    Object {
        call: Option<[usize; 2]>,
        entries: Vec<usize>,
    },
}

pub(super) struct Pickle {
    path: Arc<PathBuf>,
    nodes: Vec<Node>,
    top: usize,
    /// Where each storage's bytes start in the file, and their number.
    storages: HashMap<String, (u64, u64)>,
}

#[derive(Clone, Copy)]
pub(super) struct Item<'a>(&'a Pickle, usize);

impl Pickle {
    pub fn open(path: &Path) -> Result<Self> {
        let read = || -> Result<Self> {
            let mut archive = zip::ZipArchive::new(File::open(path)?)
                .map_err(|_| Error::msg("it is truncated, or no file of torch.save"))?;
            let (mut program, mut storages) = (Vec::new(), HashMap::new());
            for index in 0..archive.len() {
                let entry = archive.by_index(index)?;
                let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
                match (name.split_once('/').map(|(_, inner)| inner), entry.data_start()) {
                    (Some("data.pkl"), _) if entry.size() > MAX_PICKLE_BYTES => {
                        bail!("its pickle has over {MAX_PICKLE_BYTES} bytes")
                    }
                    (Some("data.pkl"), _) => _ = entry.take(MAX_PICKLE_BYTES).read_to_end(&mut program)?,
                    (Some(inner), Some(start)) => {
                        _ = storages.insert(inner.to_owned(), (start, entry.compressed_size()))
                    }
                    _ => {}
                }
            }
            let mut nodes = Vec::new();
            let top = parse(&program, &mut nodes)
                .context("its pickle is damaged, or of another protocol than torch.save's")?;
            Ok(Self { path: Arc::new(path.to_owned()), nodes, top, storages })
        };
        read().map_err(|error| error.with_path(path))
    }

    pub fn top(&self) -> Item<'_> {
        Item(self, self.top)
    }
}

impl<'a> Item<'a> {
    fn node(self) -> &'a Node {
        &self.0.nodes[self.1]
    }

    /// Also of a `torch.Size`, or of an enumeration's member, which are calls with one argument.
    fn plain(self) -> Self {
        match self.node() {
            Node::Object { call: Some([_, arguments]), .. }
                if let Node::Items(all) = &self.0.nodes[*arguments]
                    && let [only] = all[..] =>
            {
                Self(self.0, only)
            }
            _ => self,
        }
    }

    pub fn number(self) -> Option<usize> {
        if let Node::Number(own) = self.plain().node() { Some(*own) } else { None }
    }

    pub fn text(self) -> Option<&'a str> {
        if let Node::Text(own) = self.node() { Some(own) } else { None }
    }

    /// None unless it is a sequence.
    pub fn items(self) -> Vec<Self> {
        if let Node::Items(all) = self.plain().node() {
            all.iter().map(|&own| Self(self.0, own)).collect()
        } else {
            Vec::new()
        }
    }

    pub fn numbers(self) -> Option<Vec<usize>> {
        self.items().into_iter().map(Self::number).collect()
    }

    /// Those of a dictionary whose keys are strings, in order.
    pub fn entries(self) -> Vec<(&'a str, Self)> {
        let Node::Object { entries, .. } = self.node() else { return Vec::new() };
        entries
            .chunks_exact(2)
            .filter_map(|pair| Some((Self(self.0, pair[0]).text()?, Self(self.0, pair[1]))))
            .collect()
    }

    pub fn get(self, key: &str) -> Option<Self> {
        self.entries().into_iter().find(|(own, _)| *own == key).map(|(_, value)| value)
    }

    fn call_of(self, function: &str) -> Option<Vec<Self>> {
        let Node::Object { call: Some([callee, arguments]), .. } = *self.node() else { return None };
        (Self(self.0, callee).text()? == function).then(|| Self(self.0, arguments).items())
    }

    /// If it is a contiguous tensor of floating-point numbers that lies within its storage.
    pub fn tensor(self) -> Option<Stored> {
        let own = self.call_of("torch._utils._rebuild_parameter").map_or(Some(self), |all| all.first().copied())?;
        // A tensor that has attributes is wrapped once more.
        let wrapped = || Some(own.call_of("torch._tensor._rebuild_from_type_v2")?.get(2)?.items());
        let [storage, first, dims, strides, ..] = own.call_of("torch._utils._rebuild_tensor_v2").or_else(wrapped)?[..]
        else {
            return None;
        };
        let ([_, kind, key, ..], dims) = (&storage.items()[..], dims.numbers()?) else { return None };
        let named = [
            ("torch.FloatStorage", Dtype::F32),
            ("torch.BFloat16Storage", Dtype::BF16),
            ("torch.HalfStorage", Dtype::F16),
        ];
        let dtype = named.into_iter().find(|(name, _)| kind.text() == Some(name))?.1;
        let (own_type, count) =
            (DType::try_from(dtype).ok()?, dims.iter().try_fold(1usize, |all, &own| all.checked_mul(own))?);
        let [skipped, bytes] =
            [first.number()?, count].map(|elements| (elements as u64).saturating_mul(own_type.size_in_bytes() as u64));
        let ((start, len), shape) =
            (*self.0.storages.get(&format!("data/{}", key.text()?))?, candle_core::Shape::from(dims));
        let is_sound = skipped.saturating_add(bytes) <= len && (count == 0 || shape.is_contiguous(&strides.numbers()?));
        is_sound.then(|| {
            Stored::new(shape, own_type, &self.0.path, Source::Safetensors { offset: start + skipped, dtype, bytes })
        })
    }
}

/// Protocol 2. It returns the top node.
fn parse(mut program: &[u8], nodes: &mut Vec<Node>) -> Option<usize> {
    let (mut stack, mut marks, mut memo) = (Vec::<usize>::new(), Vec::new(), HashMap::new());
    let number = |program: &mut &[u8], bytes: usize| {
        Some(program.split_off(..bytes)?.iter().rev().fold(0, |all: usize, &byte| all << 8 | usize::from(byte)))
    };
    let text =
        |program: &mut &[u8], bytes: usize| Some(String::from_utf8_lossy(program.split_off(..bytes)?).into_owned());
    loop {
        let code = *program.split_off_first()?;
        let mut last = |count: usize| Some(stack.split_off(stack.len().checked_sub(count)?));
        let node = match code {
            b'.' => return stack.pop(),
            b'N' | 0x88 | 0x89 => Node::Other,
            b'G' => number(&mut program, 8).map(|_| Node::Other)?,
            b'K' | b'M' => Node::Number(number(&mut program, if code == b'K' { 1 } else { 2 })?),
            b'J' => number(&mut program, 4).map(|own| if own < 1 << 31 { Node::Number(own) } else { Node::Other })?,
            0x8a => number(&mut program, 1).and_then(|bytes| number(&mut program, bytes)).map(Node::Number)?,
            b'X' => number(&mut program, 4).and_then(|bytes| text(&mut program, bytes)).map(Node::Text)?,
            b'c' => {
                let end = program.iter().enumerate().filter(|(_, byte)| **byte == b'\n').nth(1)?.0;
                Node::Text(text(&mut program, end + 1)?.trim_end().replace('\n', "."))
            }
            b')' | b']' => Node::Items(Vec::new()),
            0x85..=0x87 => Node::Items(last(usize::from(code - 0x84))?),
            b't' => Node::Items(marks.pop().filter(|&mark| mark <= stack.len()).map(|mark| stack.split_off(mark))?),
            b'}' => Node::Object { call: None, entries: Vec::new() },
            b'R' | 0x81 => Node::Object { call: last(2)?.try_into().ok(), entries: Vec::new() },
            _ => {
                match code {
                    0x80 => _ = number(&mut program, 1)?,
                    b'(' => marks.push(stack.len()),
                    // A storage stays its description, and an object goes without its attributes.
                    b'Q' => {}
                    b'b' | b'0' => _ = stack.pop()?,
                    b'q' | b'r' => {
                        _ = memo.insert(number(&mut program, if code == b'q' { 1 } else { 4 })?, *stack.last()?)
                    }
                    b'h' | b'j' => stack.push(*memo.get(&number(&mut program, if code == b'h' { 1 } else { 4 })?)?),
                    b'a' | b's' | b'e' | b'u' => {
                        let first = if let b'e' | b'u' = code {
                            marks.pop()
                        } else {
                            stack.len().checked_sub(1 + usize::from(code == b's'))
                        };
                        let added = stack.split_off(first.filter(|&first| first <= stack.len())?);
                        let (Node::Items(all) | Node::Object { entries: all, .. }) = &mut nodes[*stack.last()?] else {
                            return None;
                        };
                        all.extend(added);
                    }
                    _ => return None,
                }
                continue;
            }
        };
        stack.push(nodes.len());
        nodes.push(node);
    }
}
