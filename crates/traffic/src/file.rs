//! The file that carries traffic over a restart: a mark, a version, a checksum, then the entries in postcard.

use crate::record::Entry;

const MARK: &[u8; 8] = b"STISTRAF";
const VERSION: u32 = 1;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Unreadable {
    #[error("it is damaged")]
    Damaged,
    #[error("it has format version {0}, which this release of stis does not know")]
    UnknownVersion(u32),
}

pub fn encode(entries: &[Entry]) -> Vec<u8> {
    let body = postcard::to_stdvec(entries).expect("entries hold only sequences of known length");
    [MARK, &VERSION.to_le_bytes()[..], &crc32fast::hash(&body).to_le_bytes(), &body].concat()
}

pub fn decode(bytes: &[u8]) -> Result<Vec<Entry>, Unreadable> {
    let (version, rest) = bytes.strip_prefix(MARK).and_then(split_number).ok_or(Unreadable::Damaged)?;
    if version != VERSION {
        return Err(Unreadable::UnknownVersion(version));
    }
    let intact = split_number(rest).filter(|(checksum, body)| *checksum == crc32fast::hash(body));
    intact.and_then(|(_, body)| postcard::from_bytes(body).ok()).ok_or(Unreadable::Damaged)
}

fn split_number(bytes: &[u8]) -> Option<(u32, &[u8])> {
    bytes.split_first_chunk().map(|(number, rest)| (u32::from_le_bytes(*number), rest))
}
