//! A source's bytes, unpacked from gzip, Zstandard or zip.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::Path;
use std::rc::Rc;

use flate2::read::MultiGzDecoder;
use zip::ZipArchive;

use super::Source;

pub(super) const ENDINGS: [&str; 3] = [".gz", ".zst", ".zstd"];
/// Text packs to a tenth or so, and padded token ids to a hundredth. Only one thing over and over goes further.
pub(super) const MAX_EXPANSION: u64 = 250;
/// Zstandard looks megabytes back, so a long system prompt or list of tools in every row costs it a few bytes.
const MAX_ZSTANDARD_EXPANSION: u64 = 5000;
/// What a file may unpack to whatever its size.
const FREE_BYTES: u64 = 4 << 20;

pub(super) fn members(archive: &Path) -> io::Result<Vec<String>> {
    let archive = ZipArchive::new(BufReader::new(File::open(archive)?))?;
    let names = archive.file_names().map(|name| Ok(name?.into_owned())).collect::<io::Result<Vec<_>>>()?;
    Ok(names.into_iter().filter(|name| !name.ends_with('/')).collect())
}

/// For the formats that are read from front to back.
pub(super) fn stream(source: &Source) -> io::Result<Box<dyn Read>> {
    let mut input = BufReader::new(open(source)?);
    let packing = Packing::of(input.fill_buf()?);
    let packed = Rc::new(Cell::new(0));
    let counted = Counted { input, bytes: packed.clone() };
    let (decoder, limit): (Box<dyn Read>, _) = match packing {
        None => return Ok(Box::new(counted.input)),
        Some(Packing::Gzip) => (Box::new(MultiGzDecoder::new(counted)), MAX_EXPANSION),
        Some(Packing::Zstandard) => (Box::new(zstd::Decoder::new(counted)?), MAX_ZSTANDARD_EXPANSION),
    };
    Ok(Box::new(Unpacked { decoder, packed, unpacked: 0, limit }))
}

/// For the formats that are read at any place.
#[cfg(any(feature = "parquet", feature = "xlsx"))]
pub(super) fn file(source: &Source) -> io::Result<File> {
    let mut file = open(source)?;
    let is_packed = Packing::of(BufReader::new(&file).fill_buf()?).is_some();
    file.rewind()?;
    if is_packed { temporary(stream(source)?) } else { Ok(file) }
}

pub(super) fn check_expansion(packed: u64, unpacked: u64, limit: u64) -> io::Result<()> {
    match unpacked > packed.saturating_mul(limit).saturating_add(FREE_BYTES) {
        true => Err(io::Error::other(format!(
            "the file unpacks to more than the limit of {limit} times its size: if that is meant, unpack it first"
        ))),
        false => Ok(()),
    }
}

fn open(source: &Source) -> io::Result<File> {
    let file = File::open(&source.path)?;
    let Some(member) = &source.member else { return Ok(file) };
    let mut archive = ZipArchive::new(BufReader::new(file))?;
    let decoder = archive.by_name(member)?;
    temporary(Unpacked {
        packed: Rc::new(decoder.compressed_size().into()),
        decoder,
        unpacked: 0,
        limit: MAX_EXPANSION,
    })
}

fn temporary(mut bytes: impl Read) -> io::Result<File> {
    let mut file = tempfile::tempfile()?;
    io::copy(&mut bytes, &mut file)?;
    file.rewind().map(|()| file)
}

enum Packing {
    Gzip,
    Zstandard,
}

impl Packing {
    fn of(start: &[u8]) -> Option<Self> {
        match start {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            // The second is a frame to skip, with which pzstd begins.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstandard),
            _ => None,
        }
    }
}

struct Counted {
    input: BufReader<File>,
    bytes: Rc<Cell<u64>>,
}

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.input.read(buffer).inspect(|&read| self.bytes.update(|bytes| bytes + read as u64))
    }
}

struct Unpacked<R> {
    decoder: R,
    packed: Rc<Cell<u64>>,
    unpacked: u64,
    limit: u64,
}

impl<R: Read> Read for Unpacked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let damaged = |error| io::Error::other(format!("the packed data is damaged or cut short ({error})"));
        let read = self.decoder.read(buffer).map_err(damaged)?;
        self.unpacked += read as u64;
        check_expansion(self.packed.get(), self.unpacked, self.limit).map(|()| read)
    }
}
