//! Samples as bytes, the same in memory and in the cache.
//!
//! ```text
//! | sample 0 | sample 1 | ... | index | summary | trailer | digest | mark |
//!
//! sample   u32s: the class, the value's bits, the number of token types, then the input ids, the labels and
//!          the token types
//! index    for each sample: its offset as a u64, and the numbers of its input ids and labels as u32s
//! summary  JSON: what became of the rows
//! trailer  u64s: the number of samples, their fingerprint, and the bytes of the summary
//! digest   BLAKE3 of all that comes before it
//! mark     the format's name and version
//! ```
//!
//! All numbers are little-endian. No checkpoint depends on this layout, so any release may change it.

use std::fs::File;
use std::io::{self, BufWriter, Cursor, Read, Seek, SeekFrom, Write};

use candle_zero_models::Sample;

use super::fingerprint::Fingerprint;
use super::mapped::Mapped;
use super::summary::Summary;

/// Its last byte is the version. Raise it whenever the layout changes, or the tokens that a row gives.
pub(super) const MARK: [u8; 8] = *b"czTOKEN8";
/// How a label, a class or a value of `None` is stored. As an f32 it is not a number.
pub(super) const NONE: u32 = u32::MAX;
const ENTRY_BYTES: usize = 16;
const TRAILER_BYTES: usize = 24;
const SEAL_BYTES: usize = blake3::OUT_LEN + MARK.len();

enum Bytes {
    Memory(Vec<u8>),
    Mapped(Mapped),
}

pub(super) struct Store(Bytes, Summary);

impl Store {
    fn new(bytes: Bytes) -> io::Result<Self> {
        let store = Self(bytes, Summary::default());
        let summary = serde_json::from_slice(&store.bytes()[store.index_end()..store.trailer_start()])?;
        Ok(Self(store.0, summary))
    }

    /// A store that a [`Writer`] has just finished.
    pub fn of_file(file: &File) -> io::Result<Self> {
        Self::new(Bytes::Mapped(Mapped::new(file)?))
    }

    /// The store in `file`, if every byte is as it was written.
    pub fn verified(mut file: &File) -> io::Result<Option<Self>> {
        let len = file.metadata()?.len();
        if len < (TRAILER_BYTES + SEAL_BYTES) as u64 {
            return Ok(None);
        }
        let expected = seal(file.take(len - SEAL_BYTES as u64))?;
        let mut found = [0; SEAL_BYTES];
        file.read_exact(&mut found)?;
        (found[..] == expected).then(|| Self::of_file(file)).transpose()
    }

    pub fn len(&self) -> usize {
        self.trailer(0) as usize
    }

    pub fn summary(&self) -> &Summary {
        &self.1
    }

    pub fn fingerprint(&self) -> u64 {
        self.trailer(1)
    }

    /// The numbers of a sample's input ids and labels.
    pub fn lengths(&self, index: usize) -> (usize, usize) {
        let entry = self.entry(index);
        (self.word(entry + 8) as usize, self.word(entry + 12) as usize)
    }

    pub fn sample(&self, index: usize) -> Sample {
        let start = u64::from_le_bytes(self.array(self.entry(index))) as usize;
        let (inputs, labels) = self.lengths(index);
        let (class, value, types) = (self.word(start), self.word(start + 4), self.word(start + 8) as usize);
        let end = start + 4 * (3 + inputs + labels + types);
        let mut words = self.bytes()[start + 12..end].as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
        let some = |word: u32| (word != NONE).then_some(word);
        let input_ids = words.by_ref().take(inputs).collect();
        let labels = words.by_ref().take(labels).map(some).collect();
        let sample = Sample::new(input_ids, labels).with_token_types(words.collect()).with_class(some(class));
        let sample = sample.with_value(some(value).map(f32::from_bits));
        if let Bytes::Mapped(mapped) = &self.0 {
            mapped.release(start..end);
        }
        sample
    }

    fn bytes(&self) -> &[u8] {
        match &self.0 {
            Bytes::Memory(bytes) => bytes,
            Bytes::Mapped(mapped) => mapped.bytes(),
        }
    }

    fn array<const N: usize>(&self, at: usize) -> [u8; N] {
        let mut array = [0; N];
        array.copy_from_slice(&self.bytes()[at..at + N]);
        array
    }

    fn word(&self, at: usize) -> u32 {
        u32::from_le_bytes(self.array(at))
    }

    fn trailer_start(&self) -> usize {
        self.bytes().len() - SEAL_BYTES - TRAILER_BYTES
    }

    fn index_end(&self) -> usize {
        self.trailer_start() - self.trailer(2) as usize
    }

    fn trailer(&self, number: usize) -> u64 {
        u64::from_le_bytes(self.array(self.trailer_start() + 8 * number))
    }

    fn entry(&self, index: usize) -> usize {
        let len = self.len();
        assert!(index < len, "there is no sample {index} among {len}");
        self.index_end() - (len - index) * ENTRY_BYTES
    }
}

fn seal(contents: impl Read) -> io::Result<Vec<u8>> {
    Ok([&blake3::Hasher::new().update_reader(contents)?.finalize().as_bytes()[..], &MARK].concat())
}

/// Takes samples one after another.
pub(super) trait Sink {
    fn push(&mut self, sample: &Sample) -> io::Result<()>;
}

/// Writes a store. The index waits in a place of its own, so nothing in memory grows with the samples.
pub(super) struct Writer<W: Write> {
    samples: BufWriter<W>,
    index: BufWriter<W>,
    offset: u64,
    len: u64,
    fingerprint: Fingerprint,
}

impl<W: Read + Write + Seek> Writer<W> {
    pub fn new(samples: W, index: W) -> Self {
        let buffered = |sink| BufWriter::with_capacity(1 << 16, sink);
        Self {
            samples: buffered(samples),
            index: buffered(index),
            offset: 0,
            len: 0,
            fingerprint: Fingerprint::default(),
        }
    }

    /// Returns what holds the whole store.
    pub fn finish(mut self, summary: &Summary) -> io::Result<W> {
        let mut index = self.index.into_inner().map_err(io::IntoInnerError::into_error)?;
        index.rewind()?;
        io::copy(&mut index, &mut self.samples)?;
        let summary = serde_json::to_vec(summary)?;
        self.samples.write_all(&summary)?;
        let trailer = [self.len, self.fingerprint.value(), summary.len() as u64];
        self.samples.write_all(trailer.map(u64::to_le_bytes).as_flattened())?;
        let mut whole = self.samples.into_inner().map_err(io::IntoInnerError::into_error)?;
        whole.rewind()?;
        let seal = seal(&mut whole)?;
        whole.seek(SeekFrom::End(0))?;
        whole.write_all(&seal)?;
        Ok(whole)
    }
}

impl Writer<Cursor<Vec<u8>>> {
    pub fn in_memory() -> Self {
        Self::new(Cursor::default(), Cursor::default())
    }

    pub fn into_store(self, summary: &Summary) -> io::Result<Store> {
        let mut bytes = self.finish(summary)?.into_inner();
        bytes.shrink_to_fit();
        Store::new(Bytes::Memory(bytes))
    }
}

impl<W: Write> Sink for Writer<W> {
    fn push(&mut self, sample: &Sample) -> io::Result<()> {
        self.fingerprint.add(sample);
        let Sample { input_ids, labels, token_types, class, value, .. } = sample;
        let mut words = vec![class.unwrap_or(NONE), value.map_or(NONE, f32::to_bits), token_types.len() as u32];
        words.extend(input_ids);
        words.extend(labels.iter().map(|label| label.unwrap_or(NONE)));
        words.extend(token_types);
        words.iter_mut().for_each(|word| *word = word.to_le());
        self.samples.write_all(bytemuck::cast_slice(&words))?;
        self.index.write_all(&self.offset.to_le_bytes())?;
        self.index.write_all([input_ids.len() as u32, labels.len() as u32].map(u32::to_le_bytes).as_flattened())?;
        (self.offset, self.len) = (self.offset + 4 * words.len() as u64, self.len + 1);
        Ok(())
    }
}
