/* The function that the benchmarks hook. */
long empty(long value)
{
    volatile long copy = value;
    return copy;
}
