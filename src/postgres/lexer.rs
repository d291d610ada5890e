//! Splits SQL into words, literals and comments, as far as [`super::sql`] needs.

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Token<'a> {
    Word(&'a str),
    Semicolon,
    /// The rest cannot be read: it is cut short, or depends on `standard_conforming_strings`.
    Doubt,
}

/// The words and semicolons that stand outside comments and quotes.
pub(super) fn tokens(sql: &str) -> impl Iterator<Item = Token<'_>> {
    Lexer(sql).filter_map(|(kind, text)| match kind {
        Kind::Word => Some(Token::Word(text)),
        Kind::Semicolon => Some(Token::Semicolon),
        Kind::Doubt => Some(Token::Doubt),
        Kind::Literal | Kind::Space | Kind::Other => None,
    })
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Word,
    Semicolon,
    /// A string, or one digit.
    Literal,
    /// White space, or a comment.
    Space,
    /// Punctuation, a parameter, or a quoted name.
    Other,
    Doubt,
}

/// Splits a text into pieces, as Postgres's lexer would.
pub(super) struct Lexer<'a>(pub &'a str);

impl<'a> Iterator for Lexer<'a> {
    type Item = (Kind, &'a str);

    fn next(&mut self) -> Option<Self::Item> {
        let text = self.0;
        let (kind, length) = match text.as_bytes() {
            [] => return None,
            [b';', ..] => (Kind::Semicolon, Some(1)),
            [b'0'..=b'9', ..] => (Kind::Literal, Some(1)),
            [first, ..] if is_word_byte(*first) => (
                Kind::Word,
                Some(text.bytes().take_while(|&b| is_word_byte(b) || b == b'$').count()),
            ),
            [first, ..] if first.is_ascii_whitespace() => (Kind::Space, Some(1)),
            [b'-', b'-', ..] => (Kind::Space, Some(text.find(['\n', '\r']).unwrap_or(text.len()))),
            [b'/', b'*', ..] => (Kind::Space, comment_length(text.as_bytes())),
            [b'"', ..] => (Kind::Other, text[1..].find('"').map(|end| end + 2)),
            [b'\'', ..] => {
                let end = text[1..].find('\'').filter(|&end| text.as_bytes()[end] != b'\\');
                (Kind::Literal, end.map(|end| end + 2))
            }
            [b'$', b'0'..=b'9', rest @ ..] => {
                (Kind::Other, Some(2 + rest.iter().take_while(|b| b.is_ascii_digit()).count()))
            }
            [b'$', ..] => (Kind::Literal, dollar_length(text)),
            _ => (Kind::Other, Some(1)),
        };
        let (piece, rest) = text.split_at(length.unwrap_or(text.len()));
        self.0 = rest;
        Some((if length.is_some() { kind } else { Kind::Doubt }, piece))
    }
}

pub(super) fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || !byte.is_ascii()
}

/// Block comments nest.
fn comment_length(text: &[u8]) -> Option<usize> {
    let (mut depth, mut at) = (1, 2);
    while depth > 0 {
        (depth, at) = match text.get(at..at + 2)? {
            b"/*" => (depth + 1, at + 2),
            b"*/" => (depth - 1, at + 2),
            _ => (depth, at + 1),
        };
    }
    Some(at)
}

/// The length of `$tag$ … $tag$`, or 1 for a lone `$`.
fn dollar_length(text: &str) -> Option<usize> {
    let name = text.bytes().skip(1).take_while(|&b| is_word_byte(b)).count();
    if text.as_bytes().get(name + 1) != Some(&b'$') {
        return Some(1);
    }
    let (tag, body) = text.split_at(name + 2);
    body.find(tag).map(|end| end + 2 * tag.len())
}
