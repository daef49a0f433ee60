/* A small library, for programs that load one and for the peers to inject. */
long twice(long value)
{
    volatile long copy = value;
    return copy + value;
}

void entry_for_frida(const char *data)
{
    (void)data;
}
