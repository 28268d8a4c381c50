//! Text to and from the server. stis only ever joins such text with ASCII, so outside UTF-8 databases each byte
//! travels as one character, and comes back as it was in any encoding.

use std::ffi::{CStr, CString, c_char};

use pgrx::pg_sys;

fn database_is_utf8() -> bool {
    // SAFETY: reads a variable.
    unsafe { pg_sys::GetDatabaseEncoding() == pg_sys::pg_enc::PG_UTF8 as i32 }
}

pub fn decode(bytes: &[u8]) -> String {
    if database_is_utf8() {
        String::from_utf8_lossy(bytes).into()
    } else {
        bytes.iter().copied().map(char::from).collect()
    }
}

pub fn encode(text: &str) -> CString {
    let byte = |character| u8::try_from(character).unwrap_or(b'?');
    let bytes: Vec<u8> = if database_is_utf8() { text.into() } else { text.chars().map(byte).collect() };
    CString::new(bytes).expect("the server's text holds no zero byte")
}

/// # Safety
/// `text` is null or a C string.
pub unsafe fn read(text: *const c_char) -> Option<String> {
    // SAFETY: the caller's.
    (!text.is_null()).then(|| decode(unsafe { CStr::from_ptr(text) }.to_bytes()))
}

/// At most `limit` bytes, cut between characters.
pub fn clip(bytes: &[u8], limit: usize) -> &[u8] {
    let length = bytes.len().min(limit + 8);
    // SAFETY: reads no more than `length` bytes.
    &bytes[..unsafe { pg_sys::pg_mbcliplen(bytes.as_ptr().cast(), length as i32, limit as i32) } as usize]
}

/// On one line, and short enough for a message.
pub fn excerpt(text: &str) -> String {
    const LIMIT: usize = 120;
    let line = encode(&itertools::join(text.split_ascii_whitespace().take(LIMIT), " "));
    let start = clip(line.as_bytes(), LIMIT);
    decode(start) + if start.len() < line.count_bytes() { "..." } else { "" }
}

pub fn quote_identifier(name: &str) -> String {
    let name = encode(name);
    // SAFETY: the result may be `name` itself, which outlives the read.
    unsafe { read(pg_sys::quote_identifier(name.as_ptr())) }.unwrap_or_default()
}

pub fn quote_literal(text: &str) -> String {
    // SAFETY: returns a new string.
    unsafe { read(pg_sys::quote_literal_cstr(encode(text).as_ptr())) }.unwrap_or_default()
}

/// As an array's input takes them.
pub fn array(texts: &[String]) -> String {
    // SAFETY: an array of texts.
    super::datum::ToSql::to_sql(&texts.to_vec())
        .map(|it| unsafe { output(pg_sys::TEXTARRAYOID, it) })
        .unwrap_or_default()
}

/// A value as its type prints it.
///
/// # Safety
/// `value` has that type.
pub unsafe fn output(type_oid: pg_sys::Oid, value: pg_sys::Datum) -> String {
    let (mut function, mut is_varlena) = (pg_sys::Oid::INVALID, false);
    // SAFETY: the caller's.
    unsafe {
        pg_sys::getTypeOutputInfo(type_oid, &mut function, &mut is_varlena);
        read(pg_sys::OidOutputFunctionCall(function, value)).unwrap_or_default()
    }
}
