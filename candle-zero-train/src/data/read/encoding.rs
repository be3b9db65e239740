//! Bytes in any encoding as UTF-8.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::Notes;

/// The encoding is judged on this much, from the first byte that is not ASCII.
const SAMPLE_BYTES: u64 = 1 << 20;

/// Invalid UTF-8 passes through, so that the reader can refuse it with its line.
pub(super) struct Decoded {
    input: BufReader<Box<dyn Read>>,
    /// Until a byte that is not ASCII has shown the encoding.
    notes: Option<Notes>,
    guessed: Option<&'static Encoding>,
}

impl Decoded {
    pub fn new(bytes: Box<dyn Read>, notes: &Notes) -> Self {
        let after_mark = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        Self { input: BufReader::new(Box::new(after_mark)), notes: Some(notes.clone()), guessed: None }
    }

    /// Fails if `text`, which has been read, has what only a wrong guess gives.
    pub fn check(&self, text: &str) -> io::Result<()> {
        match self.guessed.filter(|_| text.contains(|c| matches!(c, '\u{80}'..='\u{9f}' | '\u{fffd}'))) {
            Some(guessed) => {
                Err(io::Error::other(format!("this is neither UTF-8 nor {}: save it as UTF-8", guessed.name())))
            }
            None => Ok(()),
        }
    }

    fn choose_encoding(&mut self, notes: &Notes) -> io::Result<()> {
        let mut sample = Vec::new();
        self.input.by_ref().take(SAMPLE_BYTES).read_to_end(&mut sample)?;
        // To read damaged UTF-8 as another encoding would spoil every letter that is whole.
        let whole: usize = sample.utf8_chunks().map(|run| sure_letters(run.valid())).sum();
        let broken = sample.utf8_chunks().filter(|run| !run.invalid().is_empty()).count();
        let encoding = (broken > 2 * whole).then(|| guess(&sample)).transpose()?;
        self.guessed = encoding;
        let note = encoding.map(|encoding| format!("it is not UTF-8, and is read as {}", encoding.name()));
        notes.borrow_mut().extend(note);
        let rest = Cursor::new(sample).chain(std::mem::replace(&mut self.input, BufReader::new(Box::new(io::empty()))));
        self.input = BufReader::new(Box::new(
            DecodeReaderBytesBuilder::new().encoding(encoding).bom_sniffing(false).build(rest),
        ));
        Ok(())
    }
}

fn guess(sample: &[u8]) -> io::Result<&'static Encoding> {
    // A sign outside any word, such as `£`, is a letter in other encodings and would count for them.
    let is_in_word = |at: usize| [at.wrapping_sub(1), at + 1].iter().any(|&next| sample.get(next) >= Some(&b'@'));
    let words =
        sample.iter().enumerate().map(|(at, &byte)| if byte.is_ascii() || is_in_word(at) { byte } else { b' ' });
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(&words.collect::<Vec<_>>(), (sample.len() as u64) < SAMPLE_BYTES);
    let guessed = detector.guess(None, Utf8Detection::Deny);
    // Other scripts have whole words beyond ASCII, but Latin ones differ only in a letter here and there.
    let is_latin = guessed.is_single_byte() && !sample.windows(3).any(|run| run.iter().all(|byte| !byte.is_ascii()));
    let [own, western] = [guessed, WINDOWS_1252].map(|encoding| encoding.decode_without_bom_handling(sample).0);
    let differences = own.chars().zip(western.chars()).filter(|(own, western)| own != western).count();
    if is_latin && (1..(sample.len() / 200).max(4)).contains(&differences) {
        let name = guessed.name();
        return Err(io::Error::other(format!(
            "too few letters show whether it is {name} or windows-1252: save it as UTF-8"
        )));
    }
    Ok(guessed)
}

/// The letters beyond ASCII in a run of valid UTF-8. Text of two bytes a letter spells a few by chance, right before a
/// byte that is invalid.
fn sure_letters(run: &str) -> usize {
    let letters = |text: &str| text.chars().filter(|letter| !letter.is_ascii()).count();
    let (all, apart) = (letters(run), letters(run.trim_end_matches(|letter: char| !letter.is_ascii())));
    if all - apart > 4 { all } else { apart }
}

impl Read for Decoded {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.notes.is_some() {
            let ascii = Encoding::ascii_valid_up_to(self.input.fill_buf()?).min(buffer.len());
            match self.notes.take_if(|_| ascii == 0) {
                Some(notes) => self.choose_encoding(&notes)?,
                None => return self.input.read(&mut buffer[..ascii]),
            }
        }
        self.input.read(buffer)
    }
}
